#include <array>

#include "kernels/base/shape.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/narrow.h"
#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// Regrouping C channels takes C * C blends, which beats scalar moves up to about here.
constexpr int kMaxPermutedChannels = std::clamp(kLanes - 1, 1, 8);

// For each lane of each target vector: which source vector it comes from, and which lane there.
template <int kChannels>
struct LaneMap {
  int32_t vectors[kChannels][kLanes] = {};
  int32_t lanes[kChannels][kLanes] = {};
  // With an odd number of channels, each channel's elements lie in different lanes of the
  // interleaved vectors, so one permute serves it. For each of those lanes: the interleaved vector
  // that holds the channel there, and the voxel that it belongs to.
  int32_t holders[kChannels][kLanes] = {};
  int32_t voxels[kChannels][kLanes] = {};

  explicit constexpr LaneMap(bool split) {
    for (int i = 0; i < kChannels * kLanes; ++i) {
      const int source =
          split ? i % kLanes * kChannels + i / kLanes : i % kChannels * kLanes + i / kChannels;
      vectors[i / kLanes][i % kLanes] = source / kLanes;
      lanes[i / kLanes][i % kLanes] = source % kLanes;
      holders[i % kChannels][i % kLanes] = i / kLanes;
      voxels[i % kChannels][i % kLanes] = i / kChannels;
    }
  }
};

HWY_INLINE Vector Permuted(Vector value, const int32_t* lanes) {
  return hn::TableLookupLanes(value, hn::SetTableIndices(kFloats, lanes));
}

// Takes each lane from the vector that `owners` names.
template <int kCount>
HWY_INLINE Vector Blended(const Vector (&vectors)[kCount], const int32_t* owners) {
  const hn::RebindToSigned<Floats> ints;
  Vector result = vectors[0];
  CUBOID_UNROLL for (int i = 1; i < kCount; ++i) {
    const auto owns = hn::RebindMask(kFloats, hn::Eq(hn::LoadU(ints, owners), hn::Set(ints, i)));
    result = hn::IfThenElse(owns, vectors[i], result);
  }
  return result;
}

// Moves `blocks` vectors of voxels between interleaved channels and rows of one channel.
template <int kChannels, bool kSplit>
void Regroup(const float* from, float* to, int64_t blocks, int64_t channel_stride) {
  static constexpr LaneMap<kChannels> kMap(kSplit);
  constexpr bool kOdd = kChannels % 2 == 1;
  const int64_t from_step = kSplit ? kLanes : channel_stride;
  const int64_t to_step = kSplit ? channel_stride : kLanes;
  for (int64_t block = 0; block < blocks; ++block) {
    Vector sources[kChannels];
    CUBOID_UNROLL for (int i = 0; i < kChannels; ++i) {
      sources[i] = LoadVector(from + i * from_step);
      if (kChannels > 1 && kOdd && !kSplit) sources[i] = Permuted(sources[i], kMap.voxels[i]);
    }
    CUBOID_UNROLL for (int j = 0; j < kChannels; ++j) {
      Vector target;
      if constexpr (kChannels == 1 || (kOdd && !kSplit)) {
        target = Blended(sources, kMap.vectors[j]);
      } else if constexpr (kOdd) {
        target = Permuted(Blended(sources, kMap.holders[j]), kMap.lanes[j]);
      } else {
        Vector permuted[kChannels];
        CUBOID_UNROLL for (int i = 0; i < kChannels; ++i) permuted[i] =
            Permuted(sources[i], kMap.lanes[j]);
        target = Blended(permuted, kMap.vectors[j]);
      }
      StoreVector(target, to + j * to_step);
    }
    from += kSplit ? kChannels * kLanes : kLanes;
    to += kSplit ? kLanes : kChannels * kLanes;
  }
}

// Returns how many voxels it moved, which may be none.
template <bool kSplit, int... kIndices>
int64_t RegroupWholeVectors(const float* from, float* to, int64_t count, int64_t channels,
                            int64_t channel_stride,
                            std::integer_sequence<int, kIndices...> /*indices*/) {
  static constexpr std::array kByChannels = {Regroup<kIndices + 1, kSplit>...};
  if (channels > kMaxPermutedChannels) return 0;
  kByChannels[channels - 1](from, to, count / kLanes, channel_stride);
  return count / kLanes * kLanes;
}
constexpr auto kChannelCounts = std::make_integer_sequence<int, kMaxPermutedChannels>();

void SplitChannels(Voxels<const float> input, int64_t count, int64_t channels, float* rows,
                   int64_t channel_stride) {
  const int64_t done = input.stride != channels
                           ? 0
                           : RegroupWholeVectors<true>(input.data, rows, count, channels,
                                                       channel_stride, kChannelCounts);
  for (int64_t c = 0; c < channels && done < count; ++c) {
    for (int64_t i = done; i < count; ++i) {
      rows[c * channel_stride + i] = input.data[i * input.stride + c];
    }
  }
}

void MergeChannels(const float* rows, int64_t count, int64_t channels, int64_t channel_stride,
                   float* voxels) {
  const int64_t done = RegroupWholeVectors<false>(rows, voxels, RoundUp(count, kLanes), channels,
                                                  channel_stride, kChannelCounts);
  for (int64_t c = 0; c < channels && done < count; ++c) {
    for (int64_t i = 0; i < count; ++i) voxels[i * channels + c] = rows[c * channel_stride + i];
  }
}

constexpr int kMaxOutputs = kRegisters == 32 ? 6 : 5;
constexpr int kMaxVectors = kRegisters == 32 ? 4 : 2;

// Computes kOutputs channels from `channel` on, for kVectors vectors of voxels from `voxel` on.
// kTaps is the row's number of taps, or zero for any.
template <int kOutputs, int kVectors, int kTaps>
HWY_INLINE void ConvolveTileWith(const NarrowRow& row, const OutputPlane& plane, int64_t channel,
                                 int64_t voxel) {
  constexpr int kLines = (kVectors * kLanes + kLineFloats - 1) / kLineFloats;
  Vector sum[kOutputs][kVectors];
  CUBOID_UNROLL for (auto& sums : sum) { CUBOID_UNROLL for (Vector& value : sums) value = Zeros(); }
  for (int64_t r = 0; r < row.tap_row_count; ++r) {
    const float* weights = row.tap_rows[r].weights + channel;
    const auto [wanted, wanted_stride] = row.tap_rows[r].wanted;
    for (int64_t input = 0; input < row.inputs; ++input) {
      CUBOID_UNROLL for (int line = 0; line < kLines; ++line) {
        Prefetch<2>(wanted, voxel * wanted_stride + input * kVectors * kLanes + line * kLineFloats);
      }
      const float* from = row.tap_rows[r].input + input * row.channel_stride + voxel;
      const int64_t taps = kTaps > 0 ? kTaps : row.taps;
      for (int64_t tap = 0; tap < taps; ++tap, weights += row.outputs) {
        Vector x[kVectors];
        CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          x[v] = LoadVector(from + tap * row.dilation + v * kLanes);
        }
        CUBOID_UNROLL for (int o = 0; o < kOutputs; ++o) {
          const Vector weight = Splat(weights[o]);
          CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
            sum[o][v] = MulAddInPlace(x[v], weight, sum[o][v]);
          }
        }
      }
    }
  }
  CUBOID_UNROLL for (int o = 0; o < kOutputs; ++o) {
    const Vector scale = Splat(plane.scale ? plane.scale[channel + o] : 1.0F);
    const Vector shift = Splat(plane.shift ? plane.shift[channel + o] : 0.0F);
    float* to = row.scratch + (channel + o) * row.channel_stride + voxel;
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      StoreVector(hn::MulAdd(sum[o][v], scale, shift), to + v * kLanes);
    }
  }
}

// With few outputs, a loop over three taps would cost as much as their products.
template <int kOutputs, int kVectors>
HWY_NOINLINE void ConvolveTile(const NarrowRow& row, const OutputPlane& plane, int64_t channel,
                               int64_t voxel) {
  if (row.taps == 3) return ConvolveTileWith<kOutputs, kVectors, 3>(row, plane, channel, voxel);
  ConvolveTileWith<kOutputs, kVectors, 0>(row, plane, channel, voxel);
}

template <int kVectors, int... kIndices>
constexpr auto TilesByOutputs(std::integer_sequence<int, kIndices...> /*indices*/) {
  return std::array{ConvolveTile<kIndices + 1, kVectors>...};
}

void Convolve(const NarrowRow& row, const OutputPlane& plane) {
  constexpr auto kOutputCounts = std::make_integer_sequence<int, kMaxOutputs>();
  // One or two outputs need more vectors to hide the latency of their sums.
  static constexpr auto kDouble =
      TilesByOutputs<2 * kMaxVectors>(std::make_integer_sequence<int, 2>());
  static constexpr auto kWide = TilesByOutputs<kMaxVectors>(kOutputCounts);
  static constexpr auto kHalf = TilesByOutputs<kMaxVectors / 2>(kOutputCounts);
  static constexpr auto kSingle = TilesByOutputs<1>(kOutputCounts);
  const int64_t passes = CeilDiv(row.outputs, kMaxOutputs);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const Range channels = EvenPart(row.outputs, passes, pass);
    int64_t voxel = 0;
    const auto cover = [&](const auto& tiles, int64_t vectors) {
      for (; voxel + (vectors - 1) * kLanes < row.voxels; voxel += vectors * kLanes) {
        tiles[channels.size() - 1](row, plane, channels.begin, voxel);
      }
    };
    if (channels.size() <= std::ssize(kDouble)) cover(kDouble, int64_t{2} * kMaxVectors);
    cover(kWide, kMaxVectors);
    cover(kHalf, kMaxVectors / 2);
    cover(kSingle, 1);
  }
  float* voxels = row.scratch + row.outputs * row.channel_stride;
  MergeChannels(row.scratch, row.voxels, row.outputs, row.channel_stride, voxels);
  // With the scale and the shift done, the rest usually treats all channels alike.
  OutputPlane rest = plane;
  rest.scale = rest.shift = nullptr;
  Finish(rest, {{voxels, row.outputs}, row.voxels, nullptr, row.first_voxel, 0, row.outputs});
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const NarrowKernels& NarrowKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr NarrowKernels kKernels = {kLanes, SplitChannels, Convolve};
  return kKernels;
}

}  // namespace cuboid
