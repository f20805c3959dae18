// Matrix products, for the dense layers at the end of a network.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"

namespace cuboid {

// Multiplies [..., M, K] by [..., K, N], or by [..., N, K] if `transpose_b`. The leading axes
// broadcast. Both inputs are FP32 or both FP64.
OperatorPtr PlanMatMul(const TensorSpec& a, const TensorSpec& b, bool transpose_b);

}  // namespace cuboid
