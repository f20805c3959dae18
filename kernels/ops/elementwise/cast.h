// Conversion between element types.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"

namespace cuboid {

// Takes any two types and any rank, plane by plane. A floating-point result is rounded to the
// nearest even value. A floating-point input becomes an integer by truncation, saturating at the
// ends of the range, with NaN as 0. Integers wrap around, and all but zero is true.
OperatorPtr PlanCast(const TensorSpec& input, DataType to);

}  // namespace cuboid
