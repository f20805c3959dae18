// Reorders the axes of a tensor inside a graph.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// Axis i of the output is axis order[i] of the input, which may have any type.
struct Transpose {
  static constexpr std::string_view kKind = "Transpose";
  AxisOrder order;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  std::optional<AxisSource> Source(int axis, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
