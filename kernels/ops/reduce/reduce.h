// Reductions along one axis, which stays in the result with a length of 1. Reducing a volume's
// width, then its height and then its depth never needs the whole of it in memory.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"

namespace cuboid {

enum class Reduction { kSum, kMean, kProduct, kMax, kMin };

// The input has a ComputeType, and a floating-point one for the mean. FP32 is summed and
// multiplied in FP64. NaN passes on.
OperatorPtr PlanReduce(const TensorSpec& input, int axis, Reduction reduction);

// The INT64 index of the first largest element, or of the last. NaN counts as the largest.
OperatorPtr PlanArgMax(const TensorSpec& input, int axis, bool last);

}  // namespace cuboid
