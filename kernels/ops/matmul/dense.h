// A matrix product with constant weights: a linear layer. It is a convolution of one tap, so it has
// that one's register tiles, its weights are packed once, and it takes an epilogue.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid::op {

// Multiplies [..., K] by the matrix [K, N], or by [N, K] if `transposed`. All is FP32, not empty.
struct Dense {
  static constexpr std::string_view kKind = "Dense";
  // A longer sum is too inexact in one FP32 register.
  static constexpr int64_t kMaxDepth = 4096;
  bool transposed = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  double Flops(Specs inputs) const;
};

}  // namespace cuboid::op
