// Convolution with vectors along the width, for layers with too few channels to fill one.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/simd/isa.h"
#include "kernels/simd/pointwise.h"

namespace cuboid {

// One row of the stencil: the input row with its channels apart, and its weights as
// [phase][input channel][tap][output channel].
struct NarrowTaps {
  const float* input;
  const float* weights;
  // Any row of interleaved voxels to fetch meanwhile, for the next output row.
  Voxels<const float> wanted;
};

// The outputs of a transposed row that lie a stride apart, and so have the same taps. Any other row
// is a single phase.
struct NarrowPhase {
  int64_t taps;
  int64_t first_column;
  int64_t first_weight;
};

// One output row. All rows that the kernels read or write have `channel_stride` floats for each
// channel, which leaves room to round their length up to whole vectors.
struct NarrowRow {
  const NarrowTaps* tap_rows;
  int64_t tap_row_count;
  std::span<const NarrowPhase> phases;
  int64_t dilation;
  int64_t inputs;
  int64_t outputs;
  int64_t channel_stride;
  int64_t first_voxel;
  int64_t voxels;
  // Room for (2 * phases * outputs + 1) * channel_stride floats.
  float* scratch;
};

struct NarrowKernels {
  int lanes;
  // Up to this many channels are regrouped by permutes, and more by transposing squares.
  int permuted_channels;

  // Puts each channel of `count` voxels in a row of its own.
  void (*split_channels)(Voxels<const float> input, int64_t count, int64_t channels, float* rows,
                         int64_t channel_stride);
  void (*convolve)(const NarrowRow& row, const OutputPlane& plane);

  template <Isa>
  static const NarrowKernels& Compiled();
};

}  // namespace cuboid
