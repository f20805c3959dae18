// The register tile of direct convolution: a few voxels by one panel of output channels.
#pragma once

#include "kernels/simd/tile_epilogue.h"
#include "kernels/simd/tile_walker.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;

constexpr int TileVoxels(int vectors) {
  return std::min(kMaxTileVoxels, kRegisters * 3 / 4 / vectors);
}

// What the tiles of one region and one panel share.
struct Panel {
  const TapRow* first_row;
  const TapRow* end_row;
  // A row of taps is `runs` stretches of `length` floats.
  int64_t runs;
  int64_t length;
  int64_t input_step;
  int64_t weight_step;
  int64_t tap_floats;
  Range channels;
  const float* weights;
  // Null, or the tile that follows. Each row of taps fetches its part of that tile's inputs: asked
  // for all at once, they would stall the products.
  const Tile* next = nullptr;
  // With kFetches: each step of the products fetches `pace` more floats from here.
  const float* wanted = nullptr;
  int64_t pace = 0;
};

// A tile that is not full repeats its first voxel, which then is stored again.
template <int kVoxels, int kVectors>
HWY_INLINE void FinishTile(const Panel& panel, const Tile& tile, const OutputPlane& plane,
                           Vector (&sum)[kVoxels][kVectors]) {
  if (FinishesInRegisters(plane)) return FinishInRegisters(plane, tile.voxels, panel.channels, sum);
  FinishInMemory(plane, tile.voxels, tile.count, panel.channels, sum);
}

// Where some sums find their operands, relative to the tile's and the panel's.
struct Offsets {
  int64_t input = 0;
  int64_t weights = 0;
};

template <int kFold, bool kFetches = false, int kVoxels, int kVectors>
HWY_INLINE void Accumulate(const Panel& panel, const Tile& tile, Offsets first,
                           Vector (&sum)[kVoxels][kVectors]) {
  const float* inputs[kVoxels];
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) inputs[m] = tile.inputs[m];
  auto wanted = reinterpret_cast<uintptr_t>(panel.wanted);
  const uintptr_t pace = panel.pace * sizeof(float);
  for (int64_t run = 0; run < panel.runs; ++run) {
    const float* run_weights = panel.weights + first.weights + run * panel.weight_step;
    const int64_t run_offset = first.input + run * panel.input_step;
    for (const TapRow* row = panel.first_row; row != panel.end_row; ++row) {
      const float* weights = run_weights + row->tap * panel.tap_floats;
      int64_t at = row->input_offset + run_offset;
      const int64_t end = at + panel.length;
      for (int64_t line = at; panel.next && line < end; line += kLineFloats) {
        CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) Prefetch<2>(panel.next->inputs[m], line);
      }
      do {
        if (kFetches) PrefetchAddress<2>(std::exchange(wanted, wanted + pace));
        Vector w[kVectors];
        CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) w[v] =
            LoadVector(weights + v * kLanes);
        CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
          const Vector x = LoadInputs<kFold>(inputs[m] + Opaque(at));
          CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] =
              hn::MulAdd(x, w[v], sum[m][v]);
        }
        weights += int64_t{kVectors} * kLanes;
        at += kFold;
      } while (at != end);
    }
  }
}

inline Panel MakePanel(const StencilRegion& region, int64_t input_channels, int64_t tap_floats,
                       const float* weights, Range channels) {
  Panel panel;
  panel.first_row = region.tap_rows;
  panel.end_row = region.tap_rows + region.tap_row_count;
  const bool taps_abut = region.input_tap_step == input_channels && region.tap_step == 1;
  panel.runs = taps_abut ? 1 : region.taps_per_row;
  panel.length = input_channels * (taps_abut ? region.taps_per_row : 1);
  panel.tap_floats = tap_floats;
  panel.input_step = region.input_tap_step;
  panel.weight_step = region.tap_step * panel.tap_floats;
  panel.channels = channels;
  panel.weights = weights;
  return panel;
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
