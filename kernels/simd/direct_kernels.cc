#include <cstdlib>

#include "kernels/simd/long_sums.h"
#include "kernels/simd/panel.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

template <int kVoxels, int kVectors, int kFold>
HWY_INLINE void FinishFolded(const Panel& panel, const Tile& tile, const OutputPlane& plane,
                             Vector (&sum)[kVoxels][kVectors]) {
  Vector results[kVoxels][CeilDiv(kVectors, kFold)];
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; v += kFold) results[m][v / kFold] =
        Unfolded<kFold>(sum[m], v);
  }
  FinishTile(panel, tile, plane, results);
}

enum class Loop { kPlain, kFetching, kListed };

template <int kVoxels, int kVectors, int kFold, Loop kLoop = Loop::kPlain>
HWY_NOINLINE void ConvolveTile(const Panel& panel, const Tile& tile, const OutputPlane& plane) {
  Vector sum[kVoxels][kVectors];
  Clear(sum);
  if constexpr (kLoop == Loop::kListed) {
    AccumulateListed<kFold>(panel, tile, sum);
  } else {
    Accumulate<kFold, kLoop == Loop::kFetching>(panel, tile, {}, sum);
  }
  FinishFolded<kVoxels, kVectors, kFold>(panel, tile, plane, sum);
}

template <int kVoxels, int kVectors, int kFold>
HWY_NOINLINE void ConvolveTileInParts(const Panel& panel, const Tile& tile,
                                      const OutputPlane& plane, int64_t part_rows) {
  Vector total[kVoxels][kVectors];
  Vector sum[kVoxels][kVectors];
  Clear(total);
  Clear(sum);
  for (Panel part = panel; part.first_row != panel.end_row; part.first_row = part.end_row) {
    part.end_row = part.first_row + std::min<int64_t>(part_rows, panel.end_row - part.first_row);
    Accumulate<kFold>(part, tile, {}, sum);
    MoveSums(sum, total);
  }
  FinishFolded<kVoxels, kVectors, kFold>(panel, tile, plane, total);
}

// Takes the smallest tile that holds the voxels. A full one works on the queue, if there is one.
template <int kVectors, int kFold>
HWY_INLINE void ConvolveAnyTile(Panel& panel, const Tile& tile, const OutputPlane& plane,
                                PrefetchQueue* queue) {
  constexpr int kVoxels = TileVoxels(kVectors);
  if (tile.count > kVoxels / 2 && queue) {
    panel.wanted = queue->Take(panel.length / kFold, panel.weights);
    panel.pace = panel.wanted == panel.weights ? 0 : queue->pace;
    ConvolveTile<kVoxels, kVectors, kFold, Loop::kFetching>(panel, tile, plane);
  } else if (tile.count > kVoxels / 2 && !panel.steps.empty()) {
    ConvolveTile<kVoxels, kVectors, kFold, Loop::kListed>(panel, tile, plane);
  } else if (tile.count > kVoxels / 2) {
    ConvolveTile<kVoxels, kVectors, kFold>(panel, tile, plane);
  } else if (tile.count > 1) {
    ConvolveTile<kVoxels / 2, kVectors, kFold>(panel, tile, plane);
  } else {
    ConvolveTile<1, kVectors, kFold>(panel, tile, plane);
  }
}

// Fetches the next tile's part of the output, or of a residual.
template <int kVoxels, int64_t kChannels, typename T>
HWY_INLINE void PrefetchNext(Voxels<T> plane, const StencilRegion& region, const Tile& tile,
                             Range channels) {
  if (!plane.data) return;
  const int64_t next = kVoxels * region.voxel_column_step * plane.stride + channels.begin;
  CUBOID_UNROLL for (int64_t c = 0; c < kChannels; c += kLineFloats) {
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      Prefetch(plane.data, tile.voxels[m] * plane.stride + next + c);
    }
  }
}

template <int kVectors, int kFold>
void ConvolvePanels(const StencilRegion& region, const float* input, int64_t input_channels,
                    const PanelRun& panels, const OutputPlane& plane) {
  constexpr int kVoxels = TileVoxels(kVectors);
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  Panel panel = MakePanel(region, input_channels, input_channels / kFold * kWidth, panels.weights,
                          panels.channels);
  // With a stride, or taps along the depth alone, most rows of a stencil are new, and not only the
  // last that the walker fetches.
  const bool is_strided = (region.input_column_step > std::abs(region.input_tap_step) ||
                           (region.taps_per_row == 1 && region.tap_row_count > 1)) &&
                          panel.length >= kLineFloats;
  const int64_t part_rows = RowsPerPart(region.tap_row_count, panel.runs * panel.length / kFold);
  std::array<Offsets, 384> steps;
  if (!is_strided && region.rows * region.columns >= int64_t{4} * kVoxels) {
    panel.steps = ListSteps(panel, kFold, kWidth, steps);
  }
  Tile tile = {};
  Tile next = {};
  TileWalker ahead(region, input);
  if (is_strided) ahead.Take<kVoxels>(tile);
  for (TileWalker walker(region, input); !walker.done();) {
    panel.next = is_strided && !ahead.done() ? &next : nullptr;
    if (panel.next) ahead.Take<kVoxels>(next);
    walker.Take<kVoxels>(tile);
    for (int64_t i = 0; i < panels.count; ++i) {
      panel.Select(panels, i);
      if (!region.wanted_next) {
        if (!plane.streaming)
          PrefetchNext<kVoxels, kWidth / kFold>(plane.output, region, tile, panel.channels);
        PrefetchNext<kVoxels, kWidth / kFold>(plane.residual, region, tile, panel.channels);
        PrefetchNext<kVoxels, kWidth / kFold>(plane.late_residual, region, tile, panel.channels);
      }
      if (part_rows > 0) {
        ConvolveTileInParts<kVoxels, kVectors, kFold>(panel, tile, plane, part_rows);
      } else {
        ConvolveAnyTile<kVectors, kFold>(panel, tile, plane, region.wanted_next);
      }
      panel.next = nullptr;
    }
  }
}

template <int kVectors>
void MultiplyList(const VoxelList& list, const float* weights, Range channels,
                  const OutputPlane& plane, PrefetchQueue& wanted_next) {
  constexpr int kVoxels = TileVoxels(kVectors);
  const TapRow row = {};
  Panel panel = {.first_row = &row,
                 .end_row = &row + 1,
                 .runs = 1,
                 .length = list.length,
                 .channels = channels,
                 .weights = weights};
  Tile tile;
  for (int64_t first = 0; first < list.count; first += kVoxels) {
    tile.count = static_cast<int>(std::min<int64_t>(kVoxels, list.count - first));
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      tile.inputs[m] = list.inputs[m < tile.count ? first + m : first];
      tile.voxels[m] = list.voxels[m < tile.count ? first + m : first];
    }
    ConvolveAnyTile<kVectors, 1>(panel, tile, plane, &wanted_next);
  }
}

void Multiply(const VoxelList& list, const float* weights, Range channels, const OutputPlane& plane,
              PrefetchQueue& wanted_next) {
  static constexpr decltype(&Multiply) kPanels[] = {MultiplyList<1>, MultiplyList<2>,
                                                    MultiplyList<3>, MultiplyList<kPanelVectors>};
  kPanels[CeilDiv(channels.size(), kLanes) - 1](list, weights, channels, plane, wanted_next);
}

void Convolve(const StencilRegion& region, const float* input, int64_t input_channels,
              const PanelRun& panels, const OutputPlane& plane) {
  static constexpr DirectKernels::Convolve kPanels[] = {ConvolvePanels<1, 1>, ConvolvePanels<2, 1>,
                                                        ConvolvePanels<3, 1>,
                                                        ConvolvePanels<kPanelVectors, 1>};
  kPanels[CeilDiv(panels.channels.size(), kLanes) - 1](region, input, input_channels, panels,
                                                       plane);
}

template <int kFold>
void ConvolveFolded(const StencilRegion& region, const float* input, int64_t input_channels,
                    const PanelRun& panels, const OutputPlane& plane) {
  if constexpr (kLanes >= 4) {
    constexpr int kMost = kFold == 2 ? 3 : 1;
    static constexpr DirectKernels::Convolve kPanels[] = {ConvolvePanels<1, kFold>,
                                                          ConvolvePanels<std::min(2, kMost), kFold>,
                                                          ConvolvePanels<kMost, kFold>};
    kPanels[CeilDiv(panels.channels.size() * kFold, kLanes) - 1](region, input, input_channels,
                                                                 panels, plane);
  }
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const DirectKernels& DirectKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr DirectKernels kKernels = {
      kLanes,  kPanelVectors, HWY_NAMESPACE::Convolve, ConvolveFolded<2>, ConvolveFolded<4>,
      Multiply};
  return kKernels;
}

}  // namespace cuboid
