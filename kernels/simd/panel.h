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

// Where some sums find their operands, relative to the tile's and the panel's.
struct Offsets {
  int64_t input;
  int64_t weights;
};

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
  // Empty, or every step of the products. See ListSteps.
  std::span<const Offsets> steps;

  void Select(const PanelRun& run, int64_t index) {
    const int64_t shift = index * run.channels.size();
    channels = {run.channels.begin + shift, run.channels.end + shift};
    weights = run.weights + index * run.weight_step;
  }
};

// A tile that is not full repeats its first voxel, which then is stored again.
template <int kVoxels, int kVectors>
HWY_INLINE void FinishTile(const Panel& panel, const Tile& tile, const OutputPlane& plane,
                           Vector (&sum)[kVoxels][kVectors]) {
  if (FinishesInRegisters(plane)) return FinishInRegisters(plane, tile.voxels, panel.channels, sum);
  FinishInMemory(plane, tile.voxels, tile.count, panel.channels, sum);
}

// One step of the products.
template <int kFold, int kVoxels, int kVectors>
HWY_INLINE void AddProducts(const float* const (&inputs)[kVoxels], int64_t at, const float* weights,
                            Vector (&sum)[kVoxels][kVectors]) {
  Vector w[kVectors];
  CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) w[v] = LoadVector(weights + v * kLanes);
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    const Vector x = LoadInputs<kFold>(inputs[m] + Opaque(at));
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] = hn::MulAdd(x, w[v], sum[m][v]);
  }
}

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
        AddProducts<kFold>(inputs, at, weights, sum);
        weights += int64_t{kVectors} * kLanes;
        at += kFold;
      } while (at != end);
    }
  }
}

// Loops over runs of a few floats cost more than their products, as in a layer with one input
// channel. One loop over a list of the steps then takes their place. Returns those that it wrote.
inline std::span<const Offsets> ListSteps(const Panel& panel, int64_t fold, int64_t step_floats,
                                          std::span<Offsets> room) {
  constexpr int64_t kShortRun = 8;
  const int64_t run_steps = panel.length / fold;
  const int64_t count = panel.runs * (panel.end_row - panel.first_row) * run_steps;
  if (run_steps > kShortRun || count > std::ssize(room)) return {};
  auto step = room.begin();
  for (int64_t run = 0; run < panel.runs; ++run) {
    for (const TapRow* row = panel.first_row; row != panel.end_row; ++row) {
      for (int64_t i = 0; i < run_steps; ++i) {
        *step++ = {row->input_offset + run * panel.input_step + i * fold,
                   row->tap * panel.tap_floats + run * panel.weight_step + i * step_floats};
      }
    }
  }
  return room.first(count);
}

template <int kFold, int kVoxels, int kVectors>
HWY_INLINE void AccumulateListed(const Panel& panel, const Tile& tile,
                                 Vector (&sum)[kVoxels][kVectors]) {
  const float* inputs[kVoxels];
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) inputs[m] = tile.inputs[m];
  const Offsets* step = panel.steps.data();
  const Offsets* const end = step + panel.steps.size();
  do {
    AddProducts<kFold>(inputs, step->input, panel.weights + step->weights, sum);
  } while (++step != end);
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
