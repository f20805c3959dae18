// Winograd along the depth alone, and direct convolution within the planes. It saves about half of
// the work of layers that suit no 3-D tile: those with few input channels, as a network's first,
// and those with long or strided stencils.
#pragma once

#include <optional>

#include "kernels/ops/conv/problem.h"

namespace cuboid {

// As DirectCost, or nothing if the problem does not suit.
std::optional<double> DepthWinogradCost(const Machine& machine, const ConvProblem& problem);
OperatorPtr PlanDepthWinograd(const Machine& machine, const ConvProblem& problem);

}  // namespace cuboid
