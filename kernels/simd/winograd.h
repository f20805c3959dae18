// The three stages of Winograd convolution, with vectors across the channels.
//
// A block of tiles lives in one buffer, [vector of channels][bank][tile][slot][lane]. A tile's
// points are consecutive slots, so both transforms walk memory in sequence; the products, which
// have time to spare, do the strided reading. Only the largest tiles need more than one bank.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/base/shape.h"
#include "kernels/simd/isa.h"
#include "kernels/simd/pointwise.h"
#include "kernels/simd/prefetch_queue.h"

namespace cuboid {

// What a tile does along one axis. FMxK gives M outputs of a K-tap filter.
enum class TileAxis {
  kOneTap,
  kThreeTaps,  // Untransformed.
  kF2x3,
  kF4x3,
  kF6x3,
  kF2x5,
  kF5x2,
  kF2x3Stride2,  // The even taps share a product between the two outputs.
};

struct TileAxisSizes {
  int taps;
  int outputs;
  int points;  // As many as the inputs.
};

constexpr TileAxisSizes SizesOf(TileAxis axis) {
  constexpr std::array<TileAxisSizes, 8> kSizes = {
      {{1, 1, 1}, {3, 1, 3}, {3, 2, 4}, {3, 4, 6}, {3, 6, 8}, {5, 2, 6}, {2, 5, 6}, {3, 2, 5}}};
  return kSizes[static_cast<size_t>(axis)];
}

using TileShape = std::array<TileAxis, 3>;

// Six points interpolate at 0, ±kNearPoint, ±kFarPoint and infinity, with an eighth of the error of
// the usual 0, ±1, ±2. Four points interpolate at 0, ±1 and infinity, and eight at 0, ±1, ±2,
// ±1/2 and infinity.
inline constexpr double kNearPoint = 2.0 / 3;
inline constexpr double kFarPoint = 3.0 / 2;

inline constexpr int64_t kMaxAxisPoints = 8;
inline constexpr int64_t kMaxAxisOutputs = 6;
inline constexpr int64_t kMaxTilePoints = kMaxAxisPoints * kMaxAxisPoints * kMaxAxisPoints;
// The spare slot lets each product overwrite the point before its own, and makes the distance
// between tiles odd, which spreads them over the cache's sets.
inline constexpr int64_t kTileSlots = 6 * 6 * 6 + 1;

// Where a tile's points lie. A slice, which is those of one depth, is never split between banks.
struct TileLayout {
  // As the kernels walk it. They are slow along an axis of one point unless it comes first.
  TileShape shape;
  int depth;
  int height;
  int width;
  int bank_slices;
  int banks;

  explicit TileLayout(const TileShape& tile)
      : shape(tile[1] == TileAxis::kOneTap ? TileShape{tile[1], tile[0], tile[2]} : tile),
        depth(SizesOf(shape[0]).points),
        height(SizesOf(shape[1]).points),
        width(SizesOf(shape[2]).points),
        bank_slices(static_cast<int>(kTileSlots - 1) / (height * width)),
        banks(static_cast<int>(CeilDiv(depth, bank_slices))) {}

  // In floats from the tile's first point.
  int64_t SliceOffset(int slice, int64_t lanes, int64_t bank_stride) const {
    return slice / bank_slices * bank_stride + slice % bank_slices * lanes * height * width;
  }
};

// An input x counts as max(y, slope * y), where y = x * scale + shift. Padding stays zero.
struct InputNorm {
  // For each channel, or null to take the inputs as they are.
  const float* scale = nullptr;
  const float* shift = nullptr;
  float slope = 1;
};

// Neighbouring tiles along the width, which share the columns where they overlap.
struct TileRun {
  int64_t tiles;
  // By depth and then height: where an input row starts, or null for padding.
  std::array<const float*, kMaxAxisPoints * kMaxAxisPoints> rows;
  int64_t voxel_stride;
  int64_t width;
  // The first tile's first column, the distance between a tile's columns, and how many columns
  // the next tile lies further on.
  int64_t first_column;
  int64_t column_step;
  int64_t advance;
  InputNorm norm;
};

// Where a tile's outputs go.
struct TileTarget {
  struct Row {
    const OutputPlane* plane;  // Null for a row outside the output.
    int64_t first_voxel;
  };
  // By depth and then height.
  std::array<Row, kMaxAxisOutputs * kMaxAxisOutputs> rows;
  // The tile's first column, the distance between its columns, and which are in the output. At
  // most one lies before it.
  int64_t first_column;
  int64_t column_step;
  Range columns;
  // Unless they are null, the outputs are added to these. There must then be no activation.
  Moments moments;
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
  // Null, or the input's vectors as `gather` leaves them. Each lies in a page of its own, so where
  // many panels read them it pays to gather them first.
  float* gathered;
};

// A sum of vectors of weights, each with a factor.
struct WeightMix {
  static constexpr int kMaxTerms = 5;
  int terms = 0;
  std::array<const float*, kMaxTerms> weights = {};
  std::array<float, kMaxTerms> factors = {};
};

struct WinogradKernels {
  int lanes;
  // The tiles that `multiply` takes in one register tile.
  int tile_rows;

  // `points` is slot 0 of the run's first tile, for the vector that holds channels.begin.
  void (*transform_input)(const TileLayout& layout, const TileRun& run, Range channels,
                          float* points, int64_t vector_stride);
  void (*gather)(const PointProduct& product);
  // Writes the sum's `floats`, which are whole vectors.
  void (*mix)(const WeightMix& mix, Range floats, float* to);
  void (*multiply)(const PointProduct& product, PrefetchQueue& queue);
  // Returns whether all results are finite.
  bool (*transform_output)(const TileLayout& layout, float* points, int64_t vector_stride,
                           int64_t channels, const TileTarget& target);

  template <Isa>
  static const WinogradKernels& Compiled();
};

}  // namespace cuboid
