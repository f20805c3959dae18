// The weighted average of overlapping windows.
#pragma once

#include <cstdint>

#include "kernels/simd/isa.h"

namespace cuboid {

struct BlendKernels {
  // sums[i] += scores[i] * max(factor * weights[i], floor). With `errors`, which may be null, it is
  // Kahan's compensated sum.
  void (*add_weighted)(float* sums, float* errors, const float* scores, const float* weights,
                       float factor, float floor, int64_t count);
  // Adds a row of voxels to `sums`, the last voxel to the first.
  void (*add_reversed)(float* sums, const float* row, int64_t voxels, int64_t channels);
  // Divides the channels of each voxel by that voxel's total.
  void (*divide)(float* sums, const double* totals, int64_t voxels, int64_t channels);

  template <Isa>
  static const BlendKernels& Compiled();
};

}  // namespace cuboid
