#include <limits>
#include <numeric>

#include "kernels/simd/long_sums.h"
#include "kernels/simd/tile_epilogue.h"
#include "kernels/simd/tile_walker.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// kMaximum takes the plain instruction, which loses NaNs, and has kMaximumOrNan repeat the tiles
// whose inputs add up to one.
enum class Reduction { kWeightedSum, kMaximum, kMaximumOrNan, kScaledSum };

struct ChannelwiseOperands {
  const float* weights = nullptr;
  int64_t tap_floats = 0;
  float factor = 1;
};

constexpr int kChannelwiseVectors = 4;

constexpr int kTileSums = kRegisters / 2;
constexpr int64_t kWidth = int64_t{kChannelwiseVectors} * kLanes;

// Reduces kVectors vectors of channels for every voxel of the tile, into results[voxel][kWidth].
// Wide groups read whole voxels in sequence, which the hardware then fetches ahead.
template <Reduction kReduction, int kVectors, bool kPartial>
HWY_NOINLINE void ReduceTile(const StencilRegion& region, const Tile& tile,
                             const ChannelwiseOperands& operands, int64_t channel, int64_t lanes,
                             float* results) {
  constexpr int kVoxels = std::min(kMaxTileVoxels, kTileSums / kVectors);
  constexpr bool kIsMaximum =
      kReduction == Reduction::kMaximum || kReduction == Reduction::kMaximumOrNan;
  const float start = kIsMaximum ? -std::numeric_limits<float>::infinity() : 0;
  constexpr int kChecks = kTileSums / 2;
  Vector checks[1][kChecks];
  Clear(checks);
  const int64_t part_rows = kReduction == Reduction::kWeightedSum
                                ? RowsPerPart(region.tap_row_count, region.taps_per_row)
                                : 0;
  for (int first = 0; first < tile.count; first += kVoxels) {
    Vector total[kVoxels][kVectors];
    Clear(total);
    Vector result[kVoxels][kVectors];
    const float* inputs[kVoxels];
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      inputs[m] = tile.inputs[first + m] + channel;
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) result[m][v] = Splat(start);
    }
    for (const TapRow* row = region.tap_rows; row != region.tap_rows + region.tap_row_count;
         ++row) {
      if (part_rows > 0 && (row - region.tap_rows) % part_rows == 0) MoveSums(result, total);
      for (int64_t t = 0; t < region.taps_per_row; ++t) {
        const int64_t at = row->input_offset + t * region.input_tap_step;
        const int64_t weights = (row->tap + t * region.tap_step) * operands.tap_floats + channel;
        CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          const Vector weight = kReduction == Reduction::kWeightedSum
                                    ? LoadVector(operands.weights + weights + v * kLanes)
                                    : Zeros();
          CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
            const Vector x = LoadLanes<kPartial>(inputs[m] + at + v * kLanes, lanes);
            Vector& r = result[m][v];
            if (kReduction == Reduction::kMaximum) checks[0][(v * kVoxels + m) % kChecks] += x;
            r = kReduction == Reduction::kMaximum        ? hn::Max(x, r)
                : kReduction == Reduction::kMaximumOrNan ? MaxOrNan(r, x)
                : kReduction == Reduction::kWeightedSum  ? hn::MulAdd(x, weight, r)
                                                         : r + x;
          }
        }
      }
    }
    if (part_rows > 0) MoveSums(total, result);
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        if (kReduction == Reduction::kScaledSum) result[m][v] *= Splat(operands.factor);
        StoreVector(result[m][v], results + (first + m) * kWidth + v * kLanes);
      }
    }
  }
  if constexpr (kReduction == Reduction::kMaximum) {
    CUBOID_UNROLL for (int i = 1; i < kChecks; ++i) checks[0][0] += checks[0][i];
    if (hn::AllFalse(kFloats, hn::IsNaN(checks[0][0]))) return;
    ReduceTile<Reduction::kMaximumOrNan, kVectors, kPartial>(region, tile, operands, channel, lanes,
                                                             results);
  }
}

// What the tiles of a region share when they slide along its rows.
struct Slide {
  const StencilRegion& region;
  ChannelwiseOperands operands;
  int64_t channels;
};

// For kVoxels neighbours in a row and kTaps adjacent taps, which then share their loads.
template <int kTaps, int kVoxels, int kVectors, bool kPartial>
HWY_NOINLINE void SlideTile(const Slide& slide, const float* input, Range channels,
                            int64_t first_voxel, const OutputPlane& plane) {
  const StencilRegion& region = slide.region;
  Vector sum[kVoxels][kVectors];
  Clear(sum);
  input += channels.begin;
  const float* weights = slide.operands.weights + channels.begin;
  const int64_t step = region.input_column_step;
  const int64_t tap_floats = slide.operands.tap_floats;
  const TapRow* const end = region.tap_rows + region.tap_row_count;
  for (const TapRow* row = region.tap_rows; row != end; ++row) {
    // Below each plane's last row is one that no tile has read yet.
    const int64_t below = row->input_offset + region.input_row_step;
    if (row + 1 == end || row[1].input_offset != below) {
      const float* fresh = input;
      CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m, fresh += Opaque(step))
          Prefetch<2>(fresh, below);
    }
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      const float* from = input + Opaque(row->input_offset + v * kLanes);
      Vector w[kTaps];
      CUBOID_UNROLL for (int t = 0; t < kTaps; ++t) w[t] =
          LoadVector(weights + (row->tap + t) * tap_floats + v * kLanes);
      CUBOID_UNROLL for (int column = 0; column < kVoxels + kTaps - 1; ++column, from += step) {
        const Vector x = LoadLanes<kPartial>(from, slide.channels);
        CUBOID_UNROLL for (int t = 0; t < kTaps; ++t) {
          if (column < t || column - t >= kVoxels) continue;
          sum[column - t][v] = MulAddInPlace(x, w[t], sum[column - t][v]);
        }
      }
    }
  }
  int64_t voxels[kVoxels];
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    voxels[m] = first_voxel + m;
    if (plane.streaming) continue;
    Prefetch<2>(plane.output.data,
                (voxels[m] + region.voxel_row_step) * plane.output.stride + channels.begin);
  }
  if (FinishesInRegisters(plane)) return FinishInRegisters(plane, voxels, channels, sum);
  FinishInMemory(plane, voxels, kVoxels, channels, sum);
}

// Every channel of a tile. A voxel's last vector overlaps the one before it.
template <int kTaps, int kVoxels>
HWY_INLINE void SlideChannels(const Slide& slide, const float* input, int64_t first_voxel,
                              const OutputPlane& plane) {
  constexpr int kVectors = kLanes < kLineFloats ? 2 : 1;
  constexpr int64_t kStep = int64_t{kVectors} * kLanes;
  const int64_t channels = slide.channels;
  if (channels < kLanes) {
    return SlideTile<kTaps, kVoxels, 1, true>(slide, input, {0, channels}, first_voxel, plane);
  }
  int64_t c = 0;
  for (; c + kStep <= channels; c += kStep) {
    SlideTile<kTaps, kVoxels, kVectors, false>(slide, input, {c, c + kStep}, first_voxel, plane);
  }
  for (; c < channels; c += kLanes) {
    const int64_t first = std::min(c, channels - kLanes);
    SlideTile<kTaps, kVoxels, 1, false>(slide, input, {first, first + kLanes}, first_voxel, plane);
  }
}

// Goes down strips so narrow that a row is still in the first-level cache for the next one. The
// last tile of a row overlaps the one before it.
template <int kTaps>
bool SlideRows(const StencilRegion& region, const float* input, const ChannelwiseOperands& operands,
               int64_t channels, const OutputPlane& plane) {
  constexpr int kVoxels = std::min((kRegisters - kTaps - 1) / 2, 12);
  // Fewer do better by filling a vector with several voxels.
  constexpr int64_t kLeastChannels = std::min(kLanes, 5);
  constexpr int64_t kStripFloats = 768;
  if (region.taps_per_row != kTaps || region.columns < kVoxels || channels < kLeastChannels ||
      region.tap_row_count == 0 || region.tap_step != 1 || region.voxel_column_step != 1 ||
      region.input_tap_step != region.input_column_step ||
      RowsPerPart(region.tap_row_count, kTaps) > 0) {
    return false;
  }
  const Slide slide = {region, operands, channels};
  const int64_t strip = RoundUp(CeilDiv(kStripFloats, channels), kVoxels);
  for (int64_t left = 0; left < region.columns; left += strip) {
    for (int64_t row = 0; row < region.rows; ++row) {
      for (int64_t next = left; next < std::min(left + strip, region.columns); next += kVoxels) {
        const int64_t column = std::min(next, region.columns - kVoxels);
        SlideChannels<kTaps, kVoxels>(
            slide, input + row * region.input_row_step + column * region.input_column_step,
            region.first_voxel + row * region.voxel_row_step + column, plane);
      }
    }
  }
  return true;
}

// Takes `group` neighbouring voxels as one. With more than one, their channels fit in kWidth.
template <Reduction kReduction>
void ReduceGroups(const StencilRegion& region, const float* input,
                  const ChannelwiseOperands& operands, int64_t channels, int64_t group,
                  const OutputPlane& plane) {
  HWY_ALIGN float results[kMaxTileVoxels * kWidth];
  Tile tile;
  for (TileWalker walker(region, input); !walker.done();) {
    walker.Take<kMaxTileVoxels>(tile);
    for (int64_t first = 0; first < channels; first += kWidth) {
      const int64_t width = std::min(kWidth, channels * group - first);
      int64_t c = 0;
      const auto cover = [&](auto reduce, int64_t least, int64_t step) {
        for (; c + least <= width; c += step) {
          reduce(region, tile, operands, first + c, width - c, results + c);
        }
      };
      cover(ReduceTile<kReduction, kChannelwiseVectors, false>, kWidth, kWidth);
      cover(ReduceTile<kReduction, 2, false>, kWidth / 2, kWidth / 2);
      cover(ReduceTile<kReduction, 1, false>, kLanes, kLanes);
      cover(ReduceTile<kReduction, 1, true>, 1, kLanes);
      if (group == 1) {
        Finish(plane, {{results, kWidth}, tile.count, tile.voxels, 0, first, width});
        continue;
      }
      for (int m = 0; m < tile.count; ++m) {
        Finish(plane,
               {{results + m * kWidth, channels}, group, nullptr, tile.voxels[m], 0, channels});
      }
    }
  }
}

template <Reduction kReduction>
void ReduceChannelwise(const StencilRegion& region, const float* input,
                       const ChannelwiseOperands& operands, int64_t channels,
                       const OutputPlane& plane) {
  StencilRegion rest = region;
  if (channels % kLanes != 0 && channels <= kWidth / 2 && region.input_column_step == channels &&
      region.voxel_column_step == 1) {
    const int64_t group = std::min(kWidth / channels, kLanes / std::gcd<int64_t>(channels, kLanes));
    StencilRegion grouped = region;
    grouped.columns /= group;
    grouped.input_column_step *= group;
    grouped.voxel_column_step = group;
    ReduceGroups<kReduction>(grouped, input, operands, channels, group, plane);
    rest.columns %= group;
    rest.first_voxel += grouped.columns * group;
    input += grouped.columns * grouped.input_column_step;
  }
  ReduceGroups<kReduction>(rest, input, operands, channels, 1, plane);
}

void Depthwise(const StencilRegion& region, const float* input, const float* weights,
               int64_t channels, const OutputPlane& plane) {
  const ChannelwiseOperands operands = {weights, RoundUp(channels, kWidth)};
  if (SlideRows<3>(region, input, operands, channels, plane) ||
      SlideRows<5>(region, input, operands, channels, plane) ||
      SlideRows<7>(region, input, operands, channels, plane)) {
    return;
  }
  ReduceChannelwise<Reduction::kWeightedSum>(region, input, operands, channels, plane);
}

void Maximum(const StencilRegion& region, const float* input, int64_t channels,
             const OutputPlane& plane) {
  ReduceChannelwise<Reduction::kMaximum>(region, input, {}, channels, plane);
}

void ScaledSum(const StencilRegion& region, const float* input, float factor, int64_t channels,
               const OutputPlane& plane) {
  ReduceChannelwise<Reduction::kScaledSum>(region, input, {.factor = factor}, channels, plane);
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const ChannelwiseKernels& ChannelwiseKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr ChannelwiseKernels kKernels = {kWidth, Depthwise, Maximum, ScaledSum};
  return kKernels;
}

}  // namespace cuboid
