// The weighted average of overlapping windows.
#pragma once

#include <cstdint>

#include "kernels/simd/isa.h"

namespace cuboid {

struct BlendKernels {
  // sums[i] += scores[i] * max(factor * weights[i], floor)
  void (*add_weighted)(float* sums, const float* scores, const float* weights, float factor,
                       float floor, int64_t count);
  // Divides the channels of each voxel by that voxel's total.
  void (*divide)(float* sums, const float* totals, int64_t voxels, int64_t channels);

  template <Isa>
  static const BlendKernels& Compiled();
};

}  // namespace cuboid
