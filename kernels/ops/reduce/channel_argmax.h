// Turns class scores into labels. See AddChannelArgMax in graph/layers.h.
#pragma once

#include "kernels/ops/operator.h"
#include "kernels/simd/isa.h"

namespace cuboid {

OperatorPtr PlanChannelArgMax(const Machine& machine, const TensorSpec& input);

}  // namespace cuboid
