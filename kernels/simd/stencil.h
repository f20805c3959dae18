// Kernels that slide a stencil over a channels-last volume, with vectors across the channels.
//
// They never see padding. The caller cuts a plane into regions whose voxels all have the same taps
// inside the input, and lists only those taps.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/base/shape.h"
#include "kernels/simd/isa.h"
#include "kernels/simd/pointwise.h"
#include "kernels/simd/prefetch_queue.h"

namespace cuboid {

// Each voxel of a register tile takes a general register for its pointer.
inline constexpr int kMaxTileVoxels = 8;

// A row of the stencil along the width: where it starts in the input, and its first tap's number.
struct TapRow {
  int64_t input_offset;
  int64_t tap;
};

// Offsets into the input are in elements. Voxel (row, column) reads tap t of tap row r at
//   row * input_row_step + column * input_column_step + r.input_offset + t * input_tap_step.
struct StencilRegion {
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
  // The stencil's size with the padding that it covers.
  int64_t padded_taps;
  // Null, or memory to fetch meanwhile in place of the region's own, which is in the cache.
  PrefetchQueue* wanted_next = nullptr;
};

inline constexpr int64_t kDepthOutputs = 4;
inline constexpr int64_t kMaxDepthPoints = 16;
// Null for padding.
using DepthInputs = std::array<const float*, kMaxDepthPoints>;

// A weighted sum of some input planes, or of some points.
struct MixtureTerm {
  int index;
  float factor;
};
using Mixture = std::vector<MixtureTerm>;

// Up to kDepthOutputs planes that come from the transformed input planes, which are the points.
struct DepthTile {
  // For each output plane.
  const Mixture* mixtures;
  // From one point to the next, in the input and among the filter's taps.
  int64_t input_step;
  int64_t tap_step;
  const OutputPlane* planes;
  int64_t plane_count;
  // Unless they are null, the outputs are added to these. There must then be no activation.
  Moments moments;
};

// Voxels from anywhere, each with `length` inputs in a row.
struct VoxelList {
  const float* const* inputs;
  const int64_t* voxels;
  int64_t count;
  int64_t length;
};

// Panels of equal width that follow one another, which each tile of voxels goes through in turn.
struct PanelRun {
  // Of the first.
  const float* weights;
  Range channels;
  int64_t count = 1;
  int64_t weight_step = 0;
};

struct DirectKernels {
  // Computes the panels' output channels from `input_channels` channels at `input`.
  using Convolve = void (*)(const StencilRegion& region, const float* input, int64_t input_channels,
                            const PanelRun& panels, const OutputPlane& plane);

  int lanes;
  // The most vectors of output channels in a panel, unless it has three.
  int panel_vectors;

  // The weights are [tap][input channel][channels, padded with zeros to whole vectors].
  Convolve convolve;
  // Few output channels fill their vectors by taking F = 2 or 4 input channels at once: one vector
  // for 4, and up to three or a panel for 2. The weights are [tap][input channel / F][channels,
  // padded to whole vectors][F]. Not for one lane.
  Convolve convolve_folded_2;
  Convolve convolve_folded_4;
  // As `convolve`, for one tap.
  void (*multiply)(const VoxelList& list, const float* weights, Range channels,
                   const OutputPlane& plane, PrefetchQueue& wanted_next);

  template <Isa>
  static const DirectKernels& Compiled();
};

struct DepthTileKernels {
  // Makes a dense point of some voxels for each mixture, `point_step` apart.
  void (*transform_input)(std::span<const Mixture> mixtures, const DepthInputs& planes,
                          int64_t voxel_stride, Range voxels, int64_t channels, float* points,
                          int64_t point_step);
  // As DirectKernels::convolve, for panels of up to two vectors. Returns false, with the region
  // unfinished, if a result is not finite.
  bool (*convolve)(const StencilRegion& region, const float* input, int64_t input_channels,
                   const PanelRun& panels, const DepthTile& depth);

  template <Isa>
  static const DepthTileKernels& Compiled();
};

// Each output channel comes from its own input channel.
struct ChannelwiseKernels {
  // Few channels fill the vectors by going several voxels at a time, up to this many floats.
  int width;

  // The weights are [tap][channels, repeated to fill a multiple of `width`].
  void (*depthwise)(const StencilRegion& region, const float* input, const float* weights,
                    int64_t channels, const OutputPlane& plane);
  void (*maximum)(const StencilRegion& region, const float* input, int64_t channels,
                  const OutputPlane& plane);
  void (*scaled_sum)(const StencilRegion& region, const float* input, float factor,
                     int64_t channels, const OutputPlane& plane);

  template <Isa>
  static const ChannelwiseKernels& Compiled();
};

}  // namespace cuboid
