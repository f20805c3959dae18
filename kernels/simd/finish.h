// What pointwise_kernels.cc offers to the other kernels of the same instruction set.
#pragma once

#include "kernels/simd/pointwise.h"
#include "kernels/simd/target.h"

namespace cuboid::HWY_NAMESPACE {

// PointwiseKernels::finish.
void Finish(const OutputPlane& plane, const Sums& sums);

// Applies Gelu to whole vectors.
void GeluInPlace(float* values, int vectors);

}  // namespace cuboid::HWY_NAMESPACE
