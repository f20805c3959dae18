// Convolution with vectors along the width, for layers with too few channels to fill one.
#pragma once

#include <cstdint>

#include "kernels/simd/isa.h"
#include "kernels/simd/pointwise.h"

namespace cuboid {

// One row of the window: the input row with its channels apart, and its weights as
// [input channel][tap][output channel].
struct NarrowTaps {
  const float* input;
  const float* weights;
  // A row of interleaved voxels to fetch meanwhile, for the next output row.
  Voxels<const float> wanted;
};

// One output row. All rows that the kernels read or write have `channel_stride` floats for each
// channel, which leaves room to round their length up to whole vectors.
struct NarrowRow {
  const NarrowTaps* tap_rows;
  int64_t tap_row_count;
  int64_t taps;
  int64_t dilation;
  int64_t inputs;
  int64_t outputs;
  int64_t channel_stride;
  int64_t first_voxel;
  int64_t voxels;
  // Room for 2 * outputs * channel_stride floats.
  float* scratch;
};

struct NarrowKernels {
  int lanes;

  // Puts each channel of `count` voxels in a row of its own.
  void (*split_channels)(Voxels<const float> input, int64_t count, int64_t channels, float* rows,
                         int64_t channel_stride);
  void (*convolve)(const NarrowRow& row, const OutputPlane& plane);

  template <Isa>
  static const NarrowKernels& Compiled();
};

}  // namespace cuboid
