#include <cstring>

#include "kernels/simd/activation_math.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/tile_walker.h"
#include "kernels/simd/winograd_transforms.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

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
  // Whether the epilogue is at most a scale, a shift and a plain or leaky ReLU, which the tile
  // applies itself.
  bool is_simple;
  HWY_ALIGN float scale[kPanelVectors * kLanes];
  HWY_ALIGN float shift[kPanelVectors * kLanes];
};

// With kFold inputs side by side in the lanes, a vector holds kLanes / kFold outputs.
template <int kFold>
HWY_INLINE Vector LoadInputs(const float* from) {
  if constexpr (kFold == 1) {
    return Splat(*from);
  } else if constexpr (kFold == 2) {
    double pair;
    std::memcpy(&pair, from, sizeof(pair));
    return hn::BitCast(kFloats, hn::Set(hn::ScalableTag<double>(), pair));
  } else {
    return hn::LoadDup128(kFloats, from);
  }
}

template <int kFold>
HWY_INLINE Vector Unfold(Vector sum) {
#if HWY_TARGET != HWY_SCALAR
  if (kFold == 4) sum += hn::Shuffle1032(sum);
  sum += hn::Shuffle2301(sum);
  const hn::RebindToSigned<Floats> ints;
  const auto firsts =
      hn::And(hn::ShiftLeft<kFold / 2>(hn::Iota(ints, 0)), hn::Set(ints, kLanes - 1));
  sum = hn::TableLookupLanes(sum, hn::IndicesFromVec(kFloats, firsts));
#endif
  return sum;
}

template <int kVoxels, int kVectors, bool kStreaming>
HWY_INLINE void StoreTile(const Panel& panel, const Tile& tile, const OutputPlane& plane,
                          Vector (&sum)[kVoxels][kVectors]) {
  const auto [output, stride] = plane.output;
  const Range channels = panel.channels;
  const int64_t last_lanes = channels.size() - int64_t{kVectors - 1} * kLanes;
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    float* to = output + tile.voxels[m] * stride + channels.begin;
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v, to += kLanes) {
      if (kStreaming) {
        hn::Stream(sum[m][v], kFloats, to);
      } else if (v + 1 < kVectors || last_lanes == kLanes) {
        StoreVector(sum[m][v], to);
      } else {
        StoreFirst(sum[m][v], to, last_lanes);
      }
    }
  }
}

template <int kVoxels, int kVectors>
HWY_INLINE void FinishSimply(const Panel& panel, const Tile& tile, const OutputPlane& plane,
                             Vector (&sum)[kVoxels][kVectors]) {
  if (plane.scale || plane.shift) {
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      const Vector scale = LoadVector(panel.scale + v * kLanes);
      const Vector shift = LoadVector(panel.shift + v * kLanes);
      CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) sum[m][v] =
          hn::MulAdd(sum[m][v], scale, shift);
    }
  }
  if (plane.activation.kind == Activation::Kind::kRelu) {
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] = AtLeast(sum[m][v], 0);
    }
  }
  if (plane.activation.kind == Activation::Kind::kLeakyRelu) {
    const Vector slope = Splat(plane.activation.alpha);
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] =
          Activate<Activation::Kind::kLeakyRelu>(sum[m][v], slope, 0, 0);
    }
  }
  if (plane.streaming) return StoreTile<kVoxels, kVectors, true>(panel, tile, plane, sum);
  StoreTile<kVoxels, kVectors, false>(panel, tile, plane, sum);
}

// Each set of sums goes to its own plane. No sum may stay in a register across a call, or the
// compiler keeps it in memory throughout.
template <int kSets, int kVoxels, int kVectors>
HWY_INLINE void FinishTile(const Panel& panel, const Tile& tile, const OutputPlane* planes,
                           int64_t plane_count, Vector (&sum)[kSets][kVoxels][kVectors]) {
  if (panel.is_simple) {
    CUBOID_UNROLL for (int s = 0; s < kSets; ++s) {
      if (s < plane_count) FinishSimply(panel, tile, planes[s], sum[s]);
    }
    return;
  }
  HWY_ALIGN float sums[kSets][kVoxels][kVectors][kLanes];
  CUBOID_UNROLL for (int s = 0; s < kSets; ++s) {
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) StoreVector(sum[s][m][v], sums[s][m][v]);
    }
  }
  for (int64_t s = 0; s < plane_count; ++s) {
    Finish(planes[s], {{sums[s][0][0], int64_t{kVectors} * kLanes},
                       tile.count,
                       tile.voxels,
                       0,
                       panel.channels.begin,
                       panel.channels.size()});
  }
}

// Where one of several sets of sums finds its operands, relative to the tile's and the panel's.
struct SetOffsets {
  int64_t input = 0;
  int64_t weights = 0;
};

template <int kFold, int kSets, int kVoxels, int kVectors>
HWY_INLINE void Accumulate(const Panel& panel, const Tile& tile, SetOffsets first, SetOffsets step,
                           Vector (&sum)[kSets][kVoxels][kVectors]) {
  const float* inputs[kVoxels];
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) inputs[m] = tile.inputs[m];
  for (int64_t run = 0; run < panel.runs; ++run) {
    const float* run_weights = panel.weights + first.weights + run * panel.weight_step;
    const int64_t run_offset = first.input + run * panel.input_step;
    for (const TapRow* row = panel.first_row; row != panel.end_row; ++row) {
      const float* weights = run_weights + row->tap * panel.tap_floats;
      int64_t at = row->input_offset + run_offset;
      const int64_t end = at + panel.length;
      do {
        CUBOID_UNROLL for (int s = 0; s < kSets; ++s) {
          Vector w[kVectors];
          CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
            w[v] = LoadVector(weights + s * step.weights + v * kLanes);
          }
          CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
            const Vector x = LoadInputs<kFold>(inputs[m] + Opaque(at + s * step.input));
            CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
              sum[s][m][v] = hn::MulAdd(x, w[v], sum[s][m][v]);
            }
          }
        }
        weights += int64_t{kVectors} * kLanes;
        at += kFold;
      } while (at != end);
    }
  }
}

template <int kVoxels, int kVectors>
HWY_INLINE void Clear(Vector (&sum)[kVoxels][kVectors]) {
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] = Zeros();
  }
}

template <int kVoxels, int kVectors, int kFold>
HWY_NOINLINE void ConvolveTile(const Panel& panel, const Tile& tile, const OutputPlane& plane) {
  Vector sum[1][kVoxels][kVectors];
  Clear(sum[0]);
  Accumulate<kFold>(panel, tile, {}, {}, sum);
  if constexpr (kFold > 1) {
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) sum[0][m][0] = Unfold<kFold>(sum[0][m][0]);
  }
  FinishTile(panel, tile, &plane, 1, sum);
}

Panel MakePanel(const WindowRegion& region, int64_t input_channels, int64_t tap_floats,
                const float* weights, Range channels, const OutputPlane& plane) {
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
  panel.is_simple = !plane.residual.data && !plane.late_residual.data &&
                    plane.activation.kind <= Activation::Kind::kLeakyRelu;
  for (int64_t c = 0; c < std::min(channels.size(), std::ssize(panel.scale)); c += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, channels.size() - c);
    const int64_t at = channels.begin + c;
    StoreVector(plane.scale ? LoadFirst(plane.scale + at, lanes) : Splat(1), panel.scale + c);
    StoreVector(plane.shift ? LoadFirst(plane.shift + at, lanes) : Zeros(), panel.shift + c);
  }
  return panel;
}

template <int kVectors, int kFold>
void ConvolvePanel(const WindowRegion& region, const float* input, int64_t input_channels,
                   const float* weights, Range channels, const OutputPlane& plane) {
  constexpr int kVoxels = TileVoxels(kVectors);
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  const Panel panel =
      MakePanel(region, input_channels, input_channels / kFold * kWidth, weights, channels, plane);
  Tile tile;
  for (TileWalker walker(region, input); !walker.done();) {
    walker.Take<kVoxels>(tile);
    if (tile.count > kVoxels / 2) {
      ConvolveTile<kVoxels, kVectors, kFold>(panel, tile, plane);
    } else if (tile.count > 1) {
      ConvolveTile<kVoxels / 2, kVectors, kFold>(panel, tile, plane);
    } else {
      ConvolveTile<1, kVectors, kFold>(panel, tile, plane);
    }
  }
}

void Convolve(const WindowRegion& region, const float* input, int64_t input_channels,
              const float* weights, Range channels, const OutputPlane& plane) {
  static constexpr DirectKernels::Convolve kPanels[] = {
      ConvolvePanel<1, 1>, ConvolvePanel<2, 1>, ConvolvePanel<std::min(3, kPanelVectors), 1>,
      ConvolvePanel<kPanelVectors, 1>};
  kPanels[CeilDiv(channels.size(), kLanes) - 1](region, input, input_channels, weights, channels,
                                                plane);
}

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

// Returns false if a result is not finite. Such an input reaches every channel, so one vector of
// each voxel tells.
template <int kVoxels, int kVectors>
HWY_INLINE bool FinishPair(const Panel& panel, const Tile& tile, const PlanePair& pair,
                           Vector (&sum)[2][kVoxels][kVectors]) {
  Vector poison = sum[0][0][0] + sum[1][0][0];
  CUBOID_UNROLL for (int m = 1; m < kVoxels; ++m) poison += sum[0][m][0] + sum[1][m][0];
  if (IsPoisoned(poison * Zeros())) return false;
  FinishTile(panel, tile, pair.planes, pair.plane_count, sum);
  return true;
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
  return FinishPair(panel, tile, pair, sum);
}

// With one input channel and three adjacent taps, the loops above cost as much as the products,
// unless there are registers for larger tiles. Here a tile's neighbours share their loads.
constexpr int kTripleVoxels = 6;

template <int kVectors>
HWY_NOINLINE void SumTriples(const Panel& panel, const float* input, const PlanePair& pair,
                             Vector (&points)[4][kTripleVoxels][kVectors]) {
  const float* point_weights = panel.weights;
  for (int64_t p = 0, end = Opaque(4); p < end; ++p) {
    Vector sum[kTripleVoxels][kVectors];
    Clear(sum);
    const TapRow* row = panel.first_row;
    do {
      const float* weights = point_weights + row->tap * kVectors * kLanes;
      int64_t at = row->input_offset;
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        Vector w[3];
        CUBOID_UNROLL for (int64_t t = 0; t < 3; ++t) w[t] =
            LoadVector(weights + (t * kVectors + v) * kLanes);
        at = Opaque(at);
        CUBOID_UNROLL for (int column = 0; column < kTripleVoxels + 2; ++column) {
          const Vector x = Splat(input[at + column]);
          CUBOID_UNROLL for (int t = 0; t < 3; ++t) {
            const int m = column - t;
            if (m >= 0 && m < kTripleVoxels) sum[m][v] = MulAddInPlace(x, w[t], sum[m][v]);
          }
        }
      }
    } while (++row != panel.end_row);
    CUBOID_UNROLL for (int m = 0; m < kTripleVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) points[p][m][v] = sum[m][v];
    }
    input += pair.input_step;
    point_weights += pair.tap_step * kVectors * kLanes;
  }
}

// A row's last tile overlaps the one before it.
template <int kVectors>
bool ConvolveTriples(const WindowRegion& region, const float* input, const Panel& panel,
                     const PlanePair& pair) {
  constexpr int kHalf = kTripleVoxels / 2;
  Vector points[4][kTripleVoxels][kVectors];
  Tile tile = {kHalf};
  for (int64_t row = 0; row < region.rows; ++row, input += region.input_row_step) {
    const int64_t voxel = region.first_voxel + row * region.voxel_row_step;
    for (int64_t next = 0; next < region.columns; next += kTripleVoxels) {
      const int64_t column = std::min(next, region.columns - kTripleVoxels);
      for (int64_t p = 0; p < pair.plane_count && !pair.planes[p].streaming; ++p) {
        const auto [output, stride] = pair.planes[p].output;
        CUBOID_UNROLL for (int m = kTripleVoxels; m < 2 * kTripleVoxels; ++m) {
          Prefetch(output, (voxel + column + m) * stride + panel.channels.begin);
        }
      }
      SumTriples(panel, input + column, pair, points);
      CUBOID_UNROLL for (int first = 0; first < kTripleVoxels; first += kHalf) {
        Vector sum[2][kHalf][kVectors];
        CUBOID_UNROLL for (int m = 0; m < kHalf; ++m) {
          tile.voxels[m] = voxel + column + first + m;
          CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
            Line x;
            CUBOID_UNROLL for (int p = 0; p < 4; ++p) x[p] = points[p][first + m][v];
            TransformOutputLine<kDepthAxis>(x);
            sum[0][m][v] = x[0];
            sum[1][m][v] = x[1];
          }
        }
        if (!FinishPair(panel, tile, pair, sum)) return false;
      }
    }
  }
  return true;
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
const DirectKernels& DirectKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr DirectKernels kKernels = {
      kLanes,
      kPanelVectors,
      HWY_NAMESPACE::Convolve,
      ConvolvePanel < 1,
      kLanes < 4 ? 1 : 2 >
      , ConvolvePanel < 1, kLanes < 4 ? 1 : 4 >, TransformDepth, ConvolvePair};
  return kKernels;
}

}  // namespace cuboid
