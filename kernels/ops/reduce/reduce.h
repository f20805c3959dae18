// Reductions along one axis, which stays in the result with a length of 1. Reducing a volume's
// width, then its height and then its depth never needs the whole of it in memory.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

enum class Reduction { kSum, kMean, kProduct, kMax, kMin };

namespace op {

// The input has a ComputeType, and a floating-point one for the mean. FP32 is summed and
// multiplied in FP64. NaN passes on.
struct Reduce {
  static constexpr std::string_view kKind = "Reduce";
  int axis = 0;
  Reduction reduction = Reduction::kSum;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

// The INT64 index of the first largest element, or of the last. NaN counts as the largest.
struct ArgMax {
  static constexpr std::string_view kKind = "ArgMax";
  int axis = 0;
  bool last = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
