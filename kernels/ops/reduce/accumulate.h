// Running sums and products along one axis.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid::op {

// The input has a ComputeType. FP32 is accumulated in FP64.
struct Accumulate {
  static constexpr std::string_view kKind = "Accumulate";
  int axis = 0;
  bool product = false;
  // Leaves each element out of its own total.
  bool exclusive = false;
  bool reverse = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::op
