// Finds the largest or the smallest few elements along one axis.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid::op {

// Their INT64 indices, the best first, and of equal ones the first. NaN counts as the largest. The
// input has a ComputeType.
struct ArgTop {
  static constexpr std::string_view kKind = "ArgTop";
  int axis = 0;
  int64_t count = 1;
  bool largest = true;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::op
