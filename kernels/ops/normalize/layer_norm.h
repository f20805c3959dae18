// Layer normalisation along the last axis. Its scale and its bias are the epilogue.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid::op {

// Input: an FP32 tensor of any rank.
struct LayerNorm {
  static constexpr std::string_view kKind = "LayerNorm";
  float epsilon = 0;

  TensorSpec Output(Specs inputs) const { return inputs[0]; }
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::op
