// Matrix products in general. Compile turns most into a Dense or an Attention node.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// Multiplies [..., M, K] by [..., K, N], or by [..., N, K] if `transpose_b`. The leading axes
// broadcast. Both inputs are FP32 or both FP64.
struct MatMul {
  static constexpr std::string_view kKind = "MatMul";
  bool transpose_b = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  double Flops(Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
