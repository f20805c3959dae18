// Direct convolution with 16-bit integer products (simd/int16.h), for precision=fast.
#pragma once

#include <optional>

#include "kernels/ops/conv/problem.h"

namespace cuboid {

// As DirectCost, or nothing where it does not apply.
std::optional<double> Int16DirectCost(const Machine& machine, const ConvProblem& problem);
OperatorPtr PlanInt16Direct(const Machine& machine, const ConvProblem& problem);

}  // namespace cuboid
