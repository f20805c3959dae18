// Convolution in which each group has one input channel and one output channel.
#pragma once

#include "kernels/ops/conv/problem.h"

namespace cuboid {

OperatorPtr PlanDepthwise(const Machine& machine, const ConvProblem& problem);

}  // namespace cuboid
