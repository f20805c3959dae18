// Convolution with vectors along the width, for one group of few output channels. It may be
// transposed or dilated, but not both, and not otherwise strided.
#pragma once

#include <optional>

#include "kernels/ops/conv/problem.h"

namespace cuboid {

// As DirectCost, or nothing if the problem does not suit.
std::optional<double> NarrowCost(const Machine& machine, const ConvProblem& problem);
OperatorPtr PlanNarrow(const Machine& machine, const ConvProblem& problem);

}  // namespace cuboid
