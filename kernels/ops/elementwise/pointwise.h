// An epilogue on its own, for where no operator before it can apply it.
#pragma once

#include "kernels/ops/operator.h"
#include "kernels/simd/isa.h"

namespace cuboid {

// Input: an FP32 tensor of any rank.
OperatorPtr PlanPointwise(const Machine& machine, const TensorSpec& input);

}  // namespace cuboid
