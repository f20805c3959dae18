#include "kernels/simd/panel.h"
#include "kernels/simd/winograd_transforms.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

void TransformDepth(const DepthInputs& planes, int64_t voxel_stride, Range voxels, int64_t channels,
                    float* points, int64_t point_step) {
  const int64_t first = voxels.begin * voxel_stride;
  int64_t count = voxels.size();
  if (voxel_stride == channels) channels *= std::exchange(count, 1);
  for (int64_t voxel = 0; voxel < count; ++voxel) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      const int64_t lanes = std::min<int64_t>(kLanes, channels - c);
      Line x;
      CUBOID_UNROLL for (int p = 0; p < kPoints<kDepthAxis>; ++p) {
        x[p] = planes[p] ? LoadFirst(planes[p] + first + voxel * voxel_stride + c, lanes) : Zeros();
      }
      TransformInputLine<kDepthAxis>(x);
      CUBOID_UNROLL for (int p = 0; p < kPoints<kDepthAxis>; ++p) {
        float* to = points + p * point_step + voxel * channels + c;
        lanes == kLanes ? StoreVector(x[p], to) : StoreFirst(x[p], to, lanes);
      }
    }
  }
}

// Each point has all the registers in turn, and leaves its sums in memory.
template <int kVectors>
using PointSums = Vector[TileVoxels(kVectors)][kVectors];

// For one input channel and three adjacent taps, whose loops would cost as much as their products.
// The tile's voxels are neighbours.
template <int kVoxels, int kVectors>
HWY_INLINE void AccumulateTriples(const Panel& panel, const Tile& tile, Offsets first,
                                  Vector (&sum)[kVoxels][kVectors]) {
  const float* input = tile.inputs[0] + first.input;
  const float* point_weights = panel.weights + first.weights;
  const TapRow* row = panel.first_row;
  do {
    const float* weights = point_weights + row->tap * kVectors * kLanes;
    int64_t at = row->input_offset;
    CUBOID_UNROLL for (int64_t t = 0; t < 3; ++t) {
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

template <int kVectors, bool kTriples>
HWY_NOINLINE void SumPoint(const Panel& panel, const Tile& tile, Offsets first,
                           PointSums<kVectors>& point) {
  constexpr int kVoxels = TileVoxels(kVectors);
  PointSums<kVectors> sum;
  Clear(sum);
  kTriples ? AccumulateTriples(panel, tile, first, sum) : Accumulate<1>(panel, tile, first, sum);
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) point[m][v] = sum[m][v];
  }
}

// Reads only the points that reach this plane. Returns whether its results are finite, which the
// first and the last plane tell for all, and one vector for all channels.
template <int kPlane, int kVectors>
HWY_NOINLINE bool FinishPlane(const Panel& panel, const Tile& tile, const DepthTile& depth,
                              const PointSums<kVectors>* points) {
  constexpr int kLast = kOutputs<kDepthAxis> - 1;
  if (kPlane >= depth.plane_count) return true;
  constexpr int kVoxels = TileVoxels(kVectors);
  PointSums<kVectors> sum;
  Vector poison = Zeros();
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
      Line x;
      x[0] = kPlane == 0 ? points[0][m][v] : Zeros();
      CUBOID_UNROLL for (int p = 1; p < 5; ++p) x[p] = points[p][m][v];
      x[5] = kPlane == kLast ? points[5][m][v] : Zeros();
      TransformOutputLine<kDepthAxis>(x);
      sum[m][v] = x[kPlane];
    }
    poison += sum[m][0];
  }
  const bool finite = (kPlane != 0 && kPlane != kLast) || !IsPoisoned(poison * Zeros());
  FinishTile(panel, tile, depth.planes[kPlane], sum);
  return finite;
}

// Planes are finished as early as they can be, so that their stores overlap with the products.
template <int kVectors>
bool ConvolvePanel(const StencilRegion& region, const float* input, int64_t input_channels,
                   const float* weights, Range channels, const DepthTile& depth) {
  constexpr int kVoxels = TileVoxels(kVectors);
  const Panel panel =
      MakePanel(region, input_channels, input_channels * kVectors * kLanes, weights, channels);
  const bool has_triples = region.input_column_step == 1 && panel.length == 3 && panel.runs == 1;
  PointSums<kVectors> points[kPoints<kDepthAxis>];
  Tile tile;
  bool finite = true;
  for (TileWalker walker(region, input); finite && !walker.done();) {
    const bool is_row = walker.Take<kVoxels>(tile);
    for (int64_t d = 0; d < depth.plane_count && !depth.planes[d].streaming; ++d) {
      const auto [output, stride] = depth.planes[d].output;
      CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m)
          Prefetch(output, tile.voxels[m] * stride + channels.begin);
    }
    const auto sum_point =
        has_triples && is_row ? SumPoint<kVectors, true> : SumPoint<kVectors, false>;
    const auto sum = [&](int64_t p) {
      sum_point(panel, tile, {p * depth.input_step, p * depth.tap_step * panel.tap_floats},
                points[p]);
    };
    for (int64_t p = 1; p < 5; ++p) sum(p);
    FinishPlane<1, kVectors>(panel, tile, depth, points);
    sum(0);
    finite = FinishPlane<0, kVectors>(panel, tile, depth, points);
    FinishPlane<2, kVectors>(panel, tile, depth, points);
    sum(5);
    finite = FinishPlane<3, kVectors>(panel, tile, depth, points) && finite;
  }
  return finite;
}

bool Convolve(const StencilRegion& region, const float* input, int64_t input_channels,
              const float* weights, Range channels, const DepthTile& depth) {
  const auto convolve = channels.size() > kLanes ? ConvolvePanel<2> : ConvolvePanel<1>;
  return convolve(region, input, input_channels, weights, channels, depth);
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
