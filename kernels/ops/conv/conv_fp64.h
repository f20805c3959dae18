// Convolution in FP64, as small Eigen products.
#pragma once

#include "kernels/ops/conv/problem.h"

namespace cuboid {

// Inputs: a volume, a filter and, optionally, a bias of one value for each output channel.
OperatorPtr PlanConvFp64(const Machine& machine, const ConvProblem& problem, bool relu);

}  // namespace cuboid
