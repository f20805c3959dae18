// Convolution by its definition, in register tiles of voxels by output channels. It takes every
// problem, reads the input in place, and spends nothing on taps that fall on padding.
#pragma once

#include <memory>

#include "kernels/ops/conv/problem.h"
#include "kernels/ops/stencil/stencil_operator.h"

namespace cuboid {

// Costs are in the time of one vector multiply-add, for one batch entry.
double DirectCost(const Machine& machine, const ConvProblem& problem);
std::shared_ptr<const StencilOperator> PlanDirect(const Machine& machine,
                                                  const ConvProblem& problem);

}  // namespace cuboid
