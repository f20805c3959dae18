// PointwiseKernels::finish, for the other kernels of the same instruction set to call directly.
#pragma once

#include "kernels/simd/pointwise.h"
#include "kernels/simd/target.h"

namespace cuboid::HWY_NAMESPACE {

void Finish(const OutputPlane& plane, const Sums& sums);

}  // namespace cuboid::HWY_NAMESPACE
