// The weighted sums that resample a scan, and its scores on the way back.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/simd/isa.h"

namespace cuboid {

// The four rows of voxels around a row that is being interpolated, and the weight of each.
struct RowsAround {
  std::array<const float*, 4> rows;
  std::array<float, 4> weights;
};

// A place between two voxels of such rows, which start at the given floats.
struct PointBetween {
  int64_t lower;
  int64_t upper;
  float lower_weight;
  float upper_weight;
};

struct ResampleKernels {
  // sums[i] = the sum over t of weights[t] * rows[t * stride + i]
  void (*combine_rows)(const float* rows, int64_t stride, const float* weights, int taps,
                       int64_t count, float* sums);
  // Interpolates all channels at each point, and writes them one point after the other.
  void (*interpolate_points)(const RowsAround& around, const PointBetween* points, int64_t count,
                             int64_t channels, float* values);

  template <Isa>
  static const ResampleKernels& Compiled();
};

}  // namespace cuboid
