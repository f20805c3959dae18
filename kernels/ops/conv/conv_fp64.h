// Convolution in FP64, as small Eigen products.
#pragma once

#include "kernels/ops/conv/conv.h"

namespace cuboid {

// Inputs: a volume, a filter and, optionally, a bias of one value for each output channel.
OperatorPtr PlanConvFp64(const Machine& machine, const TensorSpec& input, const TensorSpec& filter,
                         const ConvOptions& options, bool relu);

}  // namespace cuboid
