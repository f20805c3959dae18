#include "kernels/simd/panel.h"
#include "kernels/simd/winograd_transforms.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

constexpr TileAxis kDepthAxis = TileAxis::kF2x3;

void TransformDepth(const std::array<const float*, 4>& planes, int64_t voxel_stride, Range voxels,
                    int64_t channels, float* points, int64_t point_step) {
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

// An input that is not finite reaches every channel, so one vector of each voxel tells.
template <int kSets, int kVoxels, int kVectors>
HWY_INLINE bool AreFinite(const Vector (&sum)[kSets][kVoxels][kVectors]) {
  Vector poison = sum[0][0][0];
  CUBOID_UNROLL for (int i = 1; i < kSets * kVoxels; ++i) poison += sum[i % kSets][i / kSets][0];
  return !IsPoisoned(poison * Zeros());
}

// The two middle points are summed first and turned into the two outputs, which then take one
// outer point each. So the points need no registers of their own.
template <int kVoxels, int kVectors>
HWY_NOINLINE bool ConvolvePairTile(const Panel& panel, const Tile& tile, const PlanePair& pair) {
  const SetOffsets point = {pair.input_step, pair.tap_step * panel.tap_floats};
  Vector sum[2][kVoxels][kVectors];
  Clear(sum[0]);
  Clear(sum[1]);
  Accumulate<1>(panel, tile, point, point, sum);
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vector difference = sum[0][m][v] - sum[1][m][v];
      sum[0][m][v] += sum[1][m][v];
      sum[1][m][v] = difference;
    }
  }
  Accumulate<1>(panel, tile, {}, {3 * point.input, 3 * point.weights}, sum);
  if (!AreFinite(sum)) return false;
  FinishTile(panel, tile, pair.planes, pair.plane_count, sum);
  return true;
}

// With one input channel and three adjacent taps, the loops above cost as much as the products,
// unless there are registers for larger tiles. Here each point has all the registers in turn.
constexpr int kTripleVoxels = 6;
template <int kVectors>
using TripleSums = Vector[kTripleVoxels][kVectors];

template <int kVectors>
HWY_NOINLINE void SumTriples(const Panel& panel, const float* input, const float* point_weights,
                             TripleSums<kVectors>& point) {
  TripleSums<kVectors> sum;
  Clear(sum);
  const TapRow* row = panel.first_row;
  do {
    const float* weights = point_weights + row->tap * kVectors * kLanes;
    int64_t at = row->input_offset;
    CUBOID_UNROLL for (int64_t t = 0; t < 3; ++t) {
      Vector w[kVectors];
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) w[v] =
          LoadVector(weights + (t * kVectors + v) * kLanes);
      at = Opaque(at);
      CUBOID_UNROLL for (int m = 0; m < kTripleVoxels; ++m) {
        const Vector x = Splat(input[at + m + t]);
        CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] =
            MulAddInPlace(x, w[v], sum[m][v]);
      }
    }
  } while (++row != panel.end_row);
  CUBOID_UNROLL for (int m = 0; m < kTripleVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) point[m][v] = sum[m][v];
  }
}

// The output for kPlane, from the two middle points and its own outer one.
template <int kPlane, int kVectors>
HWY_NOINLINE bool FinishTriples(const Panel& panel, const Tile& tile, const PlanePair& pair,
                                const TripleSums<kVectors> (&points)[4]) {
  Vector sum[1][kTripleVoxels][kVectors];
  CUBOID_UNROLL for (int m = 0; m < kTripleVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
      sum[0][m][v] = kPlane == 0 ? points[1][m][v] + points[2][m][v] + points[0][m][v]
                                 : points[1][m][v] - points[2][m][v] + points[3][m][v];
    }
  }
  const bool finite = AreFinite(sum);
  FinishTile(panel, tile, pair.planes + kPlane, 1, sum);
  return finite;
}

// A row's last tile overlaps the one before it.
template <int kVectors>
bool ConvolveTriples(const WindowRegion& region, const float* input, const Panel& panel,
                     const PlanePair& pair) {
  TripleSums<kVectors> points[4];
  Tile tile = {kTripleVoxels};
  bool finite = true;
  for (int64_t row = 0; row < region.rows && finite; ++row, input += region.input_row_step) {
    for (int64_t next = 0; next < region.columns; next += kTripleVoxels) {
      const int64_t column = std::min(next, region.columns - kTripleVoxels);
      const int64_t voxel = region.first_voxel + row * region.voxel_row_step + column;
      CUBOID_UNROLL for (int m = 0; m < kTripleVoxels; ++m) tile.voxels[m] = voxel + m;
      for (int64_t p = 0; p < pair.plane_count && !pair.planes[p].streaming; ++p) {
        const auto [output, stride] = pair.planes[p].output;
        CUBOID_UNROLL for (int m = kTripleVoxels; m < 2 * kTripleVoxels; ++m) {
          Prefetch(output, (voxel + m) * stride + panel.channels.begin);
        }
      }
      CUBOID_UNROLL for (int64_t p = 0; p < 4; ++p) {
        SumTriples<kVectors>(panel, input + column + p * pair.input_step,
                             panel.weights + p * pair.tap_step * kVectors * kLanes, points[p]);
        if (p == 2) finite &= FinishTriples<0, kVectors>(panel, tile, pair, points);
      }
      if (pair.plane_count > 1) finite &= FinishTriples<1, kVectors>(panel, tile, pair, points);
    }
  }
  return finite;
}

template <int kVectors>
bool ConvolvePairPanel(const WindowRegion& region, const float* input, int64_t input_channels,
                       const float* weights, Range channels, const PlanePair& pair) {
  constexpr int kVoxels = std::min(6, TileVoxels(2 * kVectors));
  const Panel panel = MakePanel(region, input_channels, input_channels * kVectors * kLanes, weights,
                                channels, pair.planes[0]);
  if (kRegisters == 16 && region.input_column_step == 1 && region.columns >= kTripleVoxels &&
      panel.length == 3 && panel.runs == 1) {
    return ConvolveTriples<kVectors>(region, input, panel, pair);
  }
  Tile tile;
  for (TileWalker walker(region, input); !walker.done();) {
    walker.Take<kVoxels>(tile);
    const auto convolve = tile.count > kVoxels / 2 ? ConvolvePairTile<kVoxels, kVectors>
                                                   : ConvolvePairTile<kVoxels / 2, kVectors>;
    if (!convolve(panel, tile, pair)) return false;
  }
  return true;
}

bool ConvolvePair(const WindowRegion& region, const float* input, int64_t input_channels,
                  const float* weights, Range channels, const PlanePair& pair) {
  const auto convolve = channels.size() > kLanes ? ConvolvePairPanel<2> : ConvolvePairPanel<1>;
  return convolve(region, input, input_channels, weights, channels, pair);
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const PlanePairKernels& PlanePairKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr PlanePairKernels kKernels = {TransformDepth, ConvolvePair};
  return kKernels;
}

}  // namespace cuboid
