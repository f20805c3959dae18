#include <limits>
#include <numeric>

#include "kernels/simd/finish.h"
#include "kernels/simd/tile_walker.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

enum class Reduction { kWeightedSum, kMaximum, kScaledSum };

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
HWY_NOINLINE void ReduceTile(const WindowRegion& region, const Tile& tile,
                             const ChannelwiseOperands& operands, int64_t channel, int64_t lanes,
                             float* results) {
  constexpr int kVoxels = std::min(kMaxTileVoxels, kTileSums / kVectors);
  const float start =
      kReduction == Reduction::kMaximum ? -std::numeric_limits<float>::infinity() : 0;
  for (int first = 0; first < tile.count; first += kVoxels) {
    Vector result[kVoxels][kVectors];
    const float* inputs[kVoxels];
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      inputs[m] = tile.inputs[first + m] + channel;
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) result[m][v] = Splat(start);
    }
    for (const TapRow* row = region.tap_rows; row != region.tap_rows + region.tap_row_count;
         ++row) {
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
            r = kReduction == Reduction::kMaximum       ? MaxOrNan(r, x)
                : kReduction == Reduction::kWeightedSum ? hn::MulAdd(x, weight, r)
                                                        : r + x;
          }
        }
      }
    }
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        if (kReduction == Reduction::kScaledSum) result[m][v] *= Splat(operands.factor);
        StoreVector(result[m][v], results + (first + m) * kWidth + v * kLanes);
      }
    }
  }
}

// Takes `group` neighbouring voxels as one. With more than one, their channels fit in kWidth.
template <Reduction kReduction>
void ReduceGroups(const WindowRegion& region, const float* input,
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
void ReduceChannelwise(const WindowRegion& region, const float* input,
                       const ChannelwiseOperands& operands, int64_t channels,
                       const OutputPlane& plane) {
  WindowRegion rest = region;
  if (channels % kLanes != 0 && channels <= kWidth / 2 && region.input_column_step == channels &&
      region.voxel_column_step == 1) {
    const int64_t group = std::min(kWidth / channels, kLanes / std::gcd<int64_t>(channels, kLanes));
    WindowRegion grouped = region;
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

void Depthwise(const WindowRegion& region, const float* input, const float* weights,
               int64_t channels, const OutputPlane& plane) {
  ReduceChannelwise<Reduction::kWeightedSum>(region, input, {weights, RoundUp(channels, kWidth)},
                                             channels, plane);
}

void Maximum(const WindowRegion& region, const float* input, int64_t channels,
             const OutputPlane& plane) {
  ReduceChannelwise<Reduction::kMaximum>(region, input, {}, channels, plane);
}

void ScaledSum(const WindowRegion& region, const float* input, float factor, int64_t channels,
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
