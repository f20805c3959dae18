// Softmax along one axis.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// The input is FP32 or FP64.
struct Softmax {
  static constexpr std::string_view kKind = "Softmax";
  int axis = 0;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
