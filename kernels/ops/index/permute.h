// Reorders the axes of a tensor inside a graph.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"
#include "kernels/simd/isa.h"

namespace cuboid {

// Axis i of the output is axis order[i] of the input, which may have any type.
OperatorPtr PlanPermute(const Machine& machine, const TensorSpec& input, const AxisOrder& order);

}  // namespace cuboid
