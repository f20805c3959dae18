// Reads or writes a tensor at places that another tensor lists.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid::op {

// How INT64 indices, negative ones from the end, address a tensor. Running throws INVALID_ARGUMENT
// for one that is out of range.
struct Addressing {
  // If set, each index stands for one element: the one at its own place, but for this axis.
  // Otherwise each row of the indices gives the leading coordinates of a slice.
  std::optional<int> element_axis;
  // For rows: how many first axes the tensor and the indices share.
  int batch_axes = 0;
};

// Inputs: a tensor of any type, and indices.
struct GatherAt {
  static constexpr std::string_view kKind = "GatherAt";
  Addressing addressing;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

// Inputs: a tensor, indices, and updates of the shape that GatherAt would give. The result is the
// tensor with the updates applied in turn. All but kReplace need a ComputeType.
struct ScatterAt {
  static constexpr std::string_view kKind = "ScatterAt";
  enum class Update { kReplace, kAdd, kMultiply, kMax, kMin };
  Addressing addressing;
  Update update = Update::kReplace;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::op
