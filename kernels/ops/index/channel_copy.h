// Copies a tensor of any type into its place in a concatenation, where it cannot be computed there.
#pragma once

#include "kernels/ops/operator.h"

namespace cuboid {

OperatorPtr PlanChannelCopy(const TensorSpec& input);

}  // namespace cuboid
