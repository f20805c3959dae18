#include <limits>

#include "kernels/simd/finish.h"
#include "kernels/simd/vectors.h"
#include "kernels/simd/window.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
// Each voxel of a tile takes a general register for its pointer.
constexpr int kMaxTileVoxels = 8;

constexpr int TileVoxels(int vectors) {
  return std::min(kMaxTileVoxels, kRegisters * 3 / 4 / vectors);
}

// Deals a region's voxels out in tiles, which run on from one row into the next.
class TileWalker {
 public:
  TileWalker(const WindowRegion& region, const float* input)
      : region_(region), input_(input), left_(region.rows * region.columns) {}

  int64_t left() const { return left_; }

  HWY_INLINE void Take(int count, const float** inputs, int64_t* voxels) {
    for (int i = 0; i < count; ++i) {
      inputs[i] = input_ + row_ * region_.input_row_step + column_ * region_.input_column_step;
      voxels[i] =
          region_.first_voxel + row_ * region_.voxel_row_step + column_ * region_.voxel_column_step;
      if (++column_ == region_.columns) {
        column_ = 0;
        ++row_;
      }
    }
    left_ -= count;
  }

 private:
  const WindowRegion& region_;
  const float* input_;
  int64_t left_;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

// How a tile reads one row of taps: `runs` stretches of `length` floats.
struct RowWalk {
  int64_t runs;
  int64_t length;
  int64_t input_step;
  int64_t weight_step;
  int64_t tap_floats;
};

template <int kVoxels, int kVectors>
HWY_NOINLINE void ConvolveTile(const WindowRegion& region, const RowWalk& walk,
                               const float* const* tile_inputs, const float* weights, float* sums) {
  Vector sum[kVoxels][kVectors];
  const float* inputs[kVoxels];
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    inputs[m] = tile_inputs[m];
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] = Zeros();
  }
  for (int64_t row = 0; row < region.tap_row_count; ++row) {
    for (int64_t run = 0; run < walk.runs; ++run) {
      const TapRow& taps = region.tap_rows[row];
      const float* weight = weights + taps.tap * walk.tap_floats + run * walk.weight_step;
      int64_t at = taps.input_offset + run * walk.input_step;
      const int64_t end = at + walk.length;
      do {
        Vector w[kVectors];
        CUBOID_UNROLL for (int v = 0; v < kVectors; ++v, weight += kLanes) w[v] =
            LoadVector(weight);
        CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
          const Vector x = Splat(inputs[m][at]);
          CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
            sum[m][v] = hn::MulAdd(x, w[v], sum[m][v]);
          }
        }
      } while (++at != end);
    }
  }
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v, sums += kLanes) StoreVector(sum[m][v], sums);
  }
}

template <int kVectors>
void ConvolvePanel(const WindowRegion& region, const float* input, int64_t input_channels,
                   const float* weights, Range channels, const OutputPlane& plane) {
  constexpr int kVoxels = TileVoxels(kVectors);
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  const int64_t tap_floats = input_channels * kWidth;
  RowWalk walk = {region.taps_per_row, input_channels, region.input_tap_step,
                  region.tap_step * tap_floats, tap_floats};
  if (region.input_tap_step == input_channels && region.tap_step == 1 && walk.runs > 0) {
    walk.length *= std::exchange(walk.runs, 1);
  }
  HWY_ALIGN float sums[kVoxels * kWidth];
  const float* inputs[kVoxels];
  int64_t voxels[kVoxels];
  for (TileWalker walker(region, input); walker.left() > 0;) {
    const int count = static_cast<int>(std::min<int64_t>(walker.left(), kVoxels));
    walker.Take(count, inputs, voxels);
    for (int m = count; m < kVoxels; ++m) inputs[m] = inputs[0];
    const auto tile = count > 4   ? ConvolveTile<kVoxels, kVectors>
                      : count > 2 ? ConvolveTile<4, kVectors>
                                  : ConvolveTile<2, kVectors>;
    tile(region, walk, inputs, weights, sums);
    Finish(plane, {{sums, kWidth}, count, voxels, 0, channels.begin, channels.size()});
  }
}

void Convolve(const WindowRegion& region, const float* input, int64_t input_channels,
              const float* weights, Range channels, const OutputPlane& plane) {
  static constexpr decltype(WindowKernels::convolve) kPanels[] = {
      ConvolvePanel<1>, ConvolvePanel<2>, ConvolvePanel<std::min(3, kPanelVectors)>,
      ConvolvePanel<kPanelVectors>};
  kPanels[CeilDiv(channels.size(), kLanes) - 1](region, input, input_channels, weights, channels,
                                                plane);
}

enum class Reduction { kWeightedSum, kMaximum, kScaledSum };

struct ChannelwiseOperands {
  const float* weights = nullptr;
  int64_t tap_floats = 0;
  float factor = 1;
};

constexpr int kChannelwiseVectors = 4;

template <Reduction kReduction, bool kPartial>
HWY_INLINE void ReduceTile(const WindowRegion& region, const float* const* inputs,
                           const ChannelwiseOperands& operands, int64_t channel, int64_t lanes,
                           float* results) {
  Vector result[kMaxTileVoxels];
  CUBOID_UNROLL for (Vector& value : result) {
    value = Splat(kReduction == Reduction::kMaximum ? -std::numeric_limits<float>::infinity() : 0);
  }
  for (int64_t row = 0; row < region.tap_row_count; ++row) {
    const TapRow& taps = region.tap_rows[row];
    for (int64_t t = 0; t < region.taps_per_row; ++t) {
      const int64_t at = taps.input_offset + t * region.input_tap_step + channel;
      Vector weight = Zeros();
      if constexpr (kReduction == Reduction::kWeightedSum) {
        const int64_t tap = taps.tap + t * region.tap_step;
        weight = LoadVector(operands.weights + tap * operands.tap_floats + channel);
      }
      CUBOID_UNROLL for (int m = 0; m < kMaxTileVoxels; ++m) {
        const Vector x = LoadLanes<kPartial>(inputs[m] + at, lanes);
        result[m] = kReduction == Reduction::kMaximum       ? MaxOrNan(result[m], x)
                    : kReduction == Reduction::kWeightedSum ? hn::MulAdd(x, weight, result[m])
                                                            : result[m] + x;
      }
    }
  }
  CUBOID_UNROLL for (Vector value : result) {
    if (kReduction == Reduction::kScaledSum) value *= Splat(operands.factor);
    StoreVector(value, results);
    results += int64_t{kChannelwiseVectors} * kLanes;
  }
}

template <Reduction kReduction>
void ReduceChannelwise(const WindowRegion& region, const float* input,
                       const ChannelwiseOperands& operands, int64_t channels,
                       const OutputPlane& plane) {
  constexpr int64_t kWidth = int64_t{kChannelwiseVectors} * kLanes;
  HWY_ALIGN float results[kMaxTileVoxels * kWidth];
  const float* inputs[kMaxTileVoxels];
  int64_t voxels[kMaxTileVoxels];
  for (TileWalker walker(region, input); walker.left() > 0;) {
    const int count = static_cast<int>(std::min<int64_t>(walker.left(), kMaxTileVoxels));
    walker.Take(count, inputs, voxels);
    for (int m = count; m < kMaxTileVoxels; ++m) inputs[m] = inputs[0];
    for (int64_t first = 0; first < channels; first += kWidth) {
      const int64_t width = std::min(kWidth, channels - first);
      int64_t c = 0;
      for (; c + kLanes <= width; c += kLanes) {
        ReduceTile<kReduction, false>(region, inputs, operands, first + c, kLanes, results + c);
      }
      if (c < width) {
        ReduceTile<kReduction, true>(region, inputs, operands, first + c, width - c, results + c);
      }
      Finish(plane, {{results, kWidth}, count, voxels, 0, first, width});
    }
  }
}

void Depthwise(const WindowRegion& region, const float* input, const float* weights,
               int64_t channels, const OutputPlane& plane) {
  ReduceChannelwise<Reduction::kWeightedSum>(region, input, {weights, RoundUp(channels, kLanes)},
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
const WindowKernels& WindowKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr WindowKernels kKernels = {kLanes,    kPanelVectors, Convolve,
                                             Depthwise, Maximum,       ScaledSum};
  return kKernels;
}

}  // namespace cuboid
