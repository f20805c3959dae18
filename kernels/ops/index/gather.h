// Picks slices of a tensor by indices that another tensor holds.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"

namespace cuboid {

// Inputs: a tensor of any type, and INT64 indices along `axis`, negative ones from its end. The
// axes of the indices take the place of that axis. Run throws INVALID_ARGUMENT for an index that
// is out of range.
OperatorPtr PlanGather(const TensorSpec& input, const Shape& indices, int axis);

}  // namespace cuboid
