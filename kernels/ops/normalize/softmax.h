// Softmax along one axis.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"

namespace cuboid {

// The input is FP32 or FP64.
OperatorPtr PlanSoftmax(const TensorSpec& input, int axis);

}  // namespace cuboid
