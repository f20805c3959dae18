// Winograd along the depth alone, and direct convolution within the planes. It saves half of the
// work of a network's first layer, whose few input channels or large strided stencil suit no 3-D
// tile.
#pragma once

#include <optional>

#include "kernels/ops/conv/problem.h"

namespace cuboid {

// As DirectCost, or nothing if the problem does not suit.
std::optional<double> DepthWinogradCost(const Machine& machine, const ConvProblem& problem);
OperatorPtr PlanDepthWinograd(const Machine& machine, const ConvProblem& problem);

}  // namespace cuboid
