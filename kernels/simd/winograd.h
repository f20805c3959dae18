// The three stages of Winograd convolution, with vectors across the channels.
//
// A block of tiles lives in one buffer, [vector of channels][tile][slot][lane]. A tile's points are
// consecutive slots, so both transforms walk memory in sequence; the products, which have time to
// spare, do the strided reading. Point (d, h, w) has the slot (d * 6 + h) * 6 + w.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/base/shape.h"
#include "kernels/simd/isa.h"
#include "kernels/simd/pointwise.h"

namespace cuboid {

// What a tile does along one axis. FMxK gives M outputs of a K-tap filter.
enum class TileAxis {
  kOneTap,
  kThreeTaps,  // Untransformed.
  kF2x3,
  kF4x3,
  kF2x5,
  kF2x3Stride2,  // The even taps share a product between the two outputs.
};

struct TileAxisSizes {
  int taps;
  int outputs;
  int points;  // As many as the inputs.
};

constexpr TileAxisSizes SizesOf(TileAxis axis) {
  constexpr std::array<TileAxisSizes, 6> kSizes = {
      {{1, 1, 1}, {3, 1, 3}, {3, 2, 4}, {3, 4, 6}, {5, 2, 6}, {3, 2, 5}}};
  return kSizes[static_cast<size_t>(axis)];
}

using TileShape = std::array<TileAxis, 3>;

// Six points interpolate at 0, ±kNearPoint, ±kFarPoint and infinity, with an eighth of the error of
// the usual 0, ±1, ±2. Four points interpolate at 0, ±1 and infinity.
inline constexpr double kNearPoint = 2.0 / 3;
inline constexpr double kFarPoint = 3.0 / 2;

inline constexpr int64_t kMaxAxisPoints = 6;
inline constexpr int64_t kMaxAxisOutputs = 4;
// The spare slot lets each product overwrite the point before its own, and makes the distance
// between tiles odd, which spreads them over the cache's sets.
inline constexpr int64_t kTileSlots = kMaxAxisPoints * kMaxAxisPoints * kMaxAxisPoints + 1;

// Neighbouring tiles along the width, which share the columns where they overlap.
struct TileRun {
  int64_t tiles;
  // [d * 6 + h]: where an input row starts, or null for padding.
  std::array<const float*, kMaxAxisPoints * kMaxAxisPoints> rows;
  int64_t voxel_stride;
  int64_t width;
  // The first tile's first column, the distance between a tile's columns, and how many columns
  // the next tile lies further on.
  int64_t first_column;
  int64_t column_step;
  int64_t advance;
};

// Where a tile's outputs go.
struct TileTarget {
  const OutputPlane* planes;
  int64_t plane_count;
  // For each of the tile's rows and columns, as in Sums::voxels.
  std::array<int64_t, kMaxAxisOutputs * kMaxAxisOutputs> voxels;
};

// Memory that the transforms will want next. The products fetch it a line at a time as they go,
// when the memory bus is otherwise idle.
struct PrefetchQueue {
  struct Span {
    const float* begin;
    const float* end;
  };
  std::array<Span, 256> spans;
  size_t size = 0;
  size_t next = 0;
  int64_t floats = 0;
  // The floats to fetch with each step of a register tile, at most a cache line.
  int64_t pace = 0;

  // What does not fit is simply not fetched early.
  void Add(const float* begin, const float* end) {
    if (size == spans.size()) return;
    spans[size++] = {begin, end};
    floats += end - begin;
  }
  // A burst would stall the products, so the fetching lasts about as long as they do.
  void SpreadOver(int64_t steps) {
    pace = std::min<int64_t>(floats / std::max<int64_t>(steps, 1) + 1, 16);
  }
};

// With wide vectors, a last panel that would be partly empty takes two inputs at once instead, so
// that each of its vectors has half as many outputs.
constexpr bool FoldsLastPanel(int64_t lanes) { return lanes >= 16; }

// Two vectors of outputs, or fewer at the end. The weights are [input / fold][output][fold], padded
// with zeros.
struct ProductPanel {
  int64_t fold;
  int64_t outputs;

  ProductPanel(int64_t lanes, int64_t outputs_left)
      : fold(FoldsLastPanel(lanes) && 2 * outputs_left <= 3 * lanes ? 2 : 1),
        outputs(std::min(RoundUp(outputs_left, lanes / fold), 2 * lanes)) {}
};

// One point's matrix product: `tiles` rows by `inputs` channels by `outputs` channels.
struct PointProduct {
  const float* input;
  float* output;
  int64_t vector_stride;
  int64_t tiles;
  int64_t inputs;
  int64_t outputs;
  // One ProductPanel after another.
  const float* weights;
  // From `input` to the next product's, in floats.
  int64_t next_input;
};

struct WinogradKernels {
  int lanes;
  // The tiles that `multiply` takes in one register tile.
  int tile_rows;

  // `points` is slot 0 of the run's first tile, for the vector that holds channels.begin.
  void (*transform_input)(const TileShape& shape, const TileRun& run, Range channels, float* points,
                          int64_t vector_stride);
  void (*multiply)(const PointProduct& product, PrefetchQueue& queue);
  // Returns false, with the tile unfinished, if a result is not finite.
  bool (*transform_output)(const TileShape& shape, float* points, int64_t vector_stride,
                           int64_t channels, const TileTarget& target);

  template <Isa>
  static const WinogradKernels& Compiled();
};

}  // namespace cuboid
