// Kernels that slide a window over a channels-last volume, with vectors across the channels.
//
// They never see padding. The caller cuts a plane into regions whose voxels all have the same taps
// inside the input, and lists only those taps.
#pragma once

#include <cstdint>

#include "kernels/base/shape.h"
#include "kernels/simd/isa.h"
#include "kernels/simd/pointwise.h"

namespace cuboid {

// A row of the window along the width: where it starts in the input, and its first tap's number.
struct TapRow {
  int64_t input_offset;
  int64_t tap;
};

// Offsets into the input are in elements. Voxel (row, column) reads tap t of tap row r at
//   row * input_row_step + column * input_column_step + r.input_offset + t * input_tap_step.
struct WindowRegion {
  int64_t rows;
  int64_t columns;
  int64_t input_row_step;
  int64_t input_column_step;
  int64_t first_voxel;
  int64_t voxel_row_step;
  int64_t voxel_column_step;

  const TapRow* tap_rows;
  int64_t tap_row_count;
  int64_t taps_per_row;
  int64_t input_tap_step;
  int64_t tap_step;
  // The window's size with the padding that it covers.
  int64_t padded_taps;
};

struct WindowKernels {
  int lanes;
  // The most vectors of output channels that `convolve` takes at once.
  int panel_vectors;

  // Computes output channels `channels` from `input_channels` channels at `input`. The weights are
  // [tap][input channel][channels, padded with zeros to whole vectors].
  void (*convolve)(const WindowRegion& region, const float* input, int64_t input_channels,
                   const float* weights, Range channels, const OutputPlane& plane);

  // In these three each output channel comes from its own input channel. The weights are
  // [tap][channels, padded to whole vectors].
  void (*depthwise)(const WindowRegion& region, const float* input, const float* weights,
                    int64_t channels, const OutputPlane& plane);
  void (*maximum)(const WindowRegion& region, const float* input, int64_t channels,
                  const OutputPlane& plane);
  void (*scaled_sum)(const WindowRegion& region, const float* input, float factor, int64_t channels,
                     const OutputPlane& plane);

  template <Isa>
  static const WindowKernels& Compiled();
};

}  // namespace cuboid
