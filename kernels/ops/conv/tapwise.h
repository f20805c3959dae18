// Direct convolution for a filter that outgrows the cache, as in a network's deepest layers. It
// goes through the filter once for a block of voxels, a tap at a time, and keeps their sums in
// memory. A tap's register tiles are full however small the volume is, and none lies on padding.
#pragma once

#include <optional>

#include "kernels/ops/conv/problem.h"

namespace cuboid {

// Nothing if the problem does not suit it.
std::optional<double> TapwiseCost(const Machine& machine, const ConvProblem& problem);
OperatorPtr PlanTapwise(const Machine& machine, const ConvProblem& problem);

}  // namespace cuboid
