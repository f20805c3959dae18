// The statistics behind group and instance normalisation. See AddGroupNorm in graph/layers.h.
//
// They are gathered plane by plane, so that each slab is read while it is still in cache, and
// become a scale and a shift for an epilogue.
#pragma once

#include <cstdint>

#include "kernels/ops/operator.h"
#include "kernels/simd/isa.h"

namespace cuboid {

// Input: an FP32 volume. Output: sums and sums of squares in FP64, [N, D, parts of a plane, 2, C].
OperatorPtr PlanPlaneMoments(const Machine& machine, const TensorSpec& volume);

enum class NormFactor { kScale, kShift };

// Input: the volume's plane moments. Output: FP32, [N, C].
OperatorPtr PlanNormFactor(const TensorSpec& volume, int64_t groups, float epsilon,
                           NormFactor factor);

}  // namespace cuboid
