#include <bitset>

#include "kernels/simd/panel.h"
#include "kernels/simd/running_moments.h"
#include "kernels/simd/winograd_transforms.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

template <int kVectors, bool kPartial>
void MixInputs(std::span<const Mixture> mixtures, const DepthInputs& planes, int64_t at,
               int64_t lanes, float* point, int64_t point_step) {
  constexpr int64_t kAhead = 128;
  for (const float* plane : std::span(planes).first(mixtures.size())) {
    CUBOID_UNROLL for (int64_t i = 0; i < int64_t{kVectors} * kLanes; i += kLineFloats) {
      if (plane) Prefetch(plane, at + kAhead + i);
    }
  }
  for (const Mixture& mixture : mixtures) {
    Vector sum[1][kVectors];
    Clear(sum);
    for (const auto [index, factor] : mixture) {
      if (!planes[index]) continue;
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        const Vector x = LoadLanes<kPartial>(planes[index] + at + v * kLanes, lanes);
        sum[0][v] = hn::MulAdd(x, Splat(factor), sum[0][v]);
      }
    }
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      kPartial ? StoreFirst(sum[0][v], point, lanes) : StoreVector(sum[0][v], point + v * kLanes);
    }
    point += point_step;
  }
}

void TransformDepth(std::span<const Mixture> mixtures, const DepthInputs& planes,
                    int64_t voxel_stride, Range voxels, int64_t channels, float* points,
                    int64_t point_step) {
  constexpr int64_t kVector = kLanes;
  int64_t count = voxels.size();
  if (voxel_stride == channels) channels *= std::exchange(count, 1);
  for (int64_t voxel = 0; voxel < count; ++voxel, points += channels) {
    const int64_t at = (voxels.begin + voxel) * voxel_stride;
    int64_t c = 0;
    const auto cover = [&](auto mix, int64_t least, int64_t step) {
      for (; c + least <= channels; c += step) {
        mix(mixtures, planes, at + c, channels - c, points + c, point_step);
      }
    };
    cover(MixInputs<4, false>, 4 * kVector, 4 * kVector);
    cover(MixInputs<2, false>, 2 * kVector, 2 * kVector);
    cover(MixInputs<1, false>, kVector, kVector);
    cover(MixInputs<1, true>, 1, kVector);
  }
}

// Each point has all the registers in turn, and leaves its sums in memory.
template <int kVectors>
using PointSums = Vector[TileVoxels(kVectors)][kVectors];

// For one input channel and a few adjacent taps, whose loops would cost as much as their products.
// The tile's voxels are neighbours.
template <int kTaps, int kVoxels, int kVectors>
HWY_INLINE void AccumulateRow(const Panel& panel, const Tile& tile, Offsets first,
                              Vector (&sum)[kVoxels][kVectors]) {
  const float* input = tile.inputs[0] + first.input;
  const float* point_weights = panel.weights + first.weights;
  const TapRow* row = panel.first_row;
  do {
    const float* weights = point_weights + row->tap * kVectors * kLanes;
    int64_t at = row->input_offset;
    CUBOID_UNROLL for (int64_t t = 0; t < kTaps; ++t) {
      Vector w[kVectors];
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) w[v] =
          LoadVector(weights + (t * kVectors + v) * kLanes);
      at = Opaque(at);
      CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
        const Vector x = Splat(input[at + m + t]);
        CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] =
            MulAddInPlace(x, w[v], sum[m][v]);
      }
    }
  } while (++row != panel.end_row);
}

// kTaps is that of AccumulateRow, or 0 for any stencil.
template <int kVectors, int kTaps>
HWY_NOINLINE void SumPoint(const Panel& panel, const Tile& tile, Offsets first,
                           PointSums<kVectors>& point) {
  constexpr int kVoxels = TileVoxels(kVectors);
  PointSums<kVectors> sum;
  Clear(sum);
  kTaps > 0 ? AccumulateRow<kTaps>(panel, tile, first, sum)
            : Accumulate<1>(panel, tile, first, sum);
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) point[m][v] = sum[m][v];
  }
}

// Returns whether the results are finite, which one vector tells for all channels.
template <int kVectors>
HWY_NOINLINE bool FinishPlane(const Panel& panel, const Tile& tile, const Mixture& mixture,
                              const PointSums<kVectors>* points, const OutputPlane& plane,
                              RunningMoments* moments) {
  constexpr int kVoxels = TileVoxels(kVectors);
  PointSums<kVectors> sum;
  Clear(sum);
  for (const auto [index, factor] : mixture) {
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] =
          MulAddInPlace(Splat(factor), points[index][m][v], sum[m][v]);
    }
  }
  Vector poison = Zeros();
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) poison += sum[m][0];
  FinishTile(panel, tile, plane, sum);
  if (moments) moments->Add(sum, tile.count);
  return !IsPoisoned(poison * Zeros());
}

// Planes are finished as early as they can be, so that their stores overlap with the products.
template <int kVectors>
HWY_INLINE bool ConvolveTile(const Panel& panel, const Tile& tile, const DepthTile& depth,
                             decltype(&SumPoint<kVectors, 0>) sum_point) {
  constexpr int kVoxels = TileVoxels(kVectors);
  for (int64_t d = 0; d < depth.plane_count && !depth.planes[d].streaming; ++d) {
    const auto [output, stride] = depth.planes[d].output;
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m)
        Prefetch(output, tile.voxels[m] * stride + panel.channels.begin);
  }
  PointSums<kVectors> points[kMaxDepthPoints];
  std::bitset<kMaxDepthPoints> summed;
  RunningMoments moments;
  // The inner planes need the fewest points.
  for (const int d : {1, 0, 2, 3}) {
    if (d >= depth.plane_count) continue;
    for (const auto [p, factor] : depth.mixtures[d]) {
      if (summed[p]) continue;
      summed[p] = true;
      sum_point(panel, tile, {p * depth.input_step, p * depth.tap_step * panel.tap_floats},
                points[p]);
    }
    if (!FinishPlane<kVectors>(panel, tile, depth.mixtures[d], points, depth.planes[d],
                               depth.moments.sums ? &moments : nullptr)) {
      return false;
    }
  }
  moments.AddTo(depth.moments, panel.channels);
  return true;
}

template <int kVectors>
bool ConvolvePanels(const StencilRegion& region, const float* input, int64_t input_channels,
                    const PanelRun& panels, const DepthTile& depth) {
  Panel panel = MakePanel(region, input_channels, input_channels * kVectors * kLanes,
                          panels.weights, panels.channels);
  const int64_t row_taps = region.input_column_step == 1 && panel.runs == 1 ? panel.length : 0;
  const auto sum_row = row_taps == 3   ? SumPoint<kVectors, 3>
                       : row_taps == 5 ? SumPoint<kVectors, 5>
                                       : SumPoint<kVectors, 0>;
  Tile tile;
  for (TileWalker walker(region, input); !walker.done();) {
    const auto sum_point =
        walker.Take<TileVoxels(kVectors)>(tile) ? sum_row : SumPoint<kVectors, 0>;
    for (int64_t i = 0; i < panels.count; ++i) {
      panel.Select(panels, i);
      if (!ConvolveTile<kVectors>(panel, tile, depth, sum_point)) return false;
    }
  }
  return true;
}

bool Convolve(const StencilRegion& region, const float* input, int64_t input_channels,
              const PanelRun& panels, const DepthTile& depth) {
  const auto convolve = panels.channels.size() > kLanes ? ConvolvePanels<2> : ConvolvePanels<1>;
  return convolve(region, input, input_channels, panels, depth);
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const DepthTileKernels& DepthTileKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr DepthTileKernels kKernels = {TransformDepth, Convolve};
  return kKernels;
}

}  // namespace cuboid
