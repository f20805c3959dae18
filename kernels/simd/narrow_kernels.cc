#include <array>

#include "kernels/base/shape.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/long_sums.h"
#include "kernels/simd/narrow.h"
#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// Regrouping C channels takes C * C blends, which is the fastest way up to about here.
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

template <bool kSplit, int... kIndices>
constexpr auto RegroupersByChannels(std::integer_sequence<int, kIndices...> /*indices*/) {
  return std::array{Regroup<kIndices + 1, kSplit>...};
}
constexpr auto kChannelCounts = std::make_integer_sequence<int, kMaxPermutedChannels>();
constexpr auto kSplitters = RegroupersByChannels<true>(kChannelCounts);
constexpr auto kMergers = RegroupersByChannels<false>(kChannelCounts);

HWY_INLINE void Transpose([[maybe_unused]] Vector (&square)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
  CUBOID_UNROLL for (int size = 1; size < kLanes; size *= 2) {
    Vector dealt[kLanes];
    CUBOID_UNROLL for (int64_t i = 0; i < kLanes / 2; ++i) {
      dealt[i] = hn::ConcatEven(kFloats, square[2 * i + 1], square[2 * i]);
      dealt[i + kLanes / 2] = hn::ConcatOdd(kFloats, square[2 * i + 1], square[2 * i]);
    }
    CUBOID_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = dealt[i];
  }
#endif
}

// For at least a vector of voxels. The last square overlaps the one before it.
void SplitSquares(Voxels<const float> input, int64_t count, int64_t channels, float* rows,
                  int64_t channel_stride) {
  for (int64_t next = 0; next < count; next += kLanes) {
    const int64_t voxel = std::min(next, count - kLanes);
    for (int64_t c = 0; c < channels; c += kLanes) {
      const int64_t lanes = std::min<int64_t>(kLanes, channels - c);
      const float* from = input.data + voxel * input.stride + c;
      Vector square[kLanes];
      CUBOID_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = LoadFirst(from, lanes);
        Prefetch(from, kLanes * input.stride);
        from += Opaque(input.stride);
      }
      Transpose(square);
      CUBOID_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < lanes) StoreVector(square[i], rows + (c + i) * channel_stride + voxel);
      }
    }
  }
}

void SplitChannels(Voxels<const float> input, int64_t count, int64_t channels, float* rows,
                   int64_t channel_stride) {
  int64_t done = 0;
  if (input.stride == channels && channels <= kMaxPermutedChannels) {
    done = count / kLanes * kLanes;
    kSplitters[channels - 1](input.data, rows, count / kLanes, channel_stride);
  } else if (count >= kLanes) {
    return SplitSquares(input, count, channels, rows, channel_stride);
  }
  for (int64_t c = 0; c < channels && done < count; ++c) {
    for (int64_t i = done; i < count; ++i) {
      rows[c * channel_stride + i] = input.data[i * input.stride + c];
    }
  }
}

// Rounds the voxels up to whole vectors, and may write one vector past those.
void MergeChannels(const float* rows, int64_t count, int64_t channels, int64_t channel_stride,
                   float* voxels) {
  if (channels <= kMaxPermutedChannels) {
    return kMergers[channels - 1](rows, voxels, CeilDiv(count, kLanes), channel_stride);
  }
  for (int64_t voxel = 0; voxel < count; voxel += kLanes) {
    // The last channels spill into the next voxel, so they go first.
    for (int64_t c = (channels - 1) / kLanes * kLanes; c >= 0; c -= kLanes) {
      Vector square[kLanes];
      CUBOID_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = LoadVector(rows + std::min(c + i, channels - 1) * channel_stride + voxel);
      }
      Transpose(square);
      CUBOID_UNROLL for (int i = 0; i < kLanes; ++i) {
        StoreVector(square[i], voxels + (voxel + i) * channels + c);
      }
    }
  }
}

constexpr int kMaxOutputs = kRegisters == 32 ? 6 : 5;

// One or two outputs need more vectors to hide the latency of their sums.
constexpr int MostVectors(int64_t outputs) { return kRegisters / (outputs <= 2 ? 4 : 8); }

// Some channels and some voxels of one phase.
struct TileStart {
  int64_t phase;
  int64_t channel;
  int64_t voxel;
};

// kTaps is the phase's number of taps, or zero for any.
template <int kOutputs, int kVectors, int kTaps>
HWY_INLINE void ConvolveTileWith(const NarrowRow& row, const OutputPlane& plane,
                                 const TileStart& start) {
  constexpr int kLines = (kVectors * kLanes + kLineFloats - 1) / kLineFloats;
  const NarrowPhase phase = row.phases[start.phase];
  const int64_t channel = start.channel;
  const int64_t voxel = start.voxel;
  Vector sum[kOutputs][kVectors];
  Clear(sum);
  const int64_t taps = kTaps > 0 ? kTaps : phase.taps;
  const int64_t dilation = row.dilation;
  const int64_t outputs = row.outputs;
  const int64_t channel_stride = row.channel_stride;
  // One tile of these voxels fetches for all.
  const bool is_last = start.phase + 1 == std::ssize(row.phases) && channel + kOutputs == outputs;
  const int64_t part_rows = kTaps > 0 ? 0 : RowsPerPart(row.tap_row_count, row.inputs * taps);
  Vector total[kOutputs][kVectors];
  Clear(total);
  for (int64_t r = 0, part_end = part_rows; r < row.tap_row_count; ++r) {
    if (part_rows > 0 && r == part_end) {
      MoveSums(sum, total);
      part_end += part_rows;
    }
    const float* weights = row.tap_rows[r].weights + phase.first_weight + channel;
    const float* from = row.tap_rows[r].input + phase.first_column + voxel;
    const float* wanted = is_last ? row.tap_rows[r].wanted.data : nullptr;
    int64_t fetched = voxel * row.tap_rows[r].wanted.stride;
    for (int64_t left = row.inputs; left > 0; --left, from += Opaque(channel_stride)) {
      if (wanted) {
        CUBOID_UNROLL for (int line = 0; line < kLines; ++line)
            Prefetch<2>(wanted, fetched + line * kLineFloats);
        fetched += kVectors * kLanes;
      }
      for (int64_t tap = 0; tap < taps; ++tap, weights += outputs) {
        Vector x[kVectors];
        CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          x[v] = LoadVector(from + tap * dilation + v * kLanes);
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
  if (part_rows > 0) MoveSums(total, sum);
  CUBOID_UNROLL for (int o = 0; o < kOutputs; ++o) {
    const Vector scale = Splat(plane.scale ? plane.scale[channel + o] : 1.0F);
    const Vector shift = Splat(plane.shift ? plane.shift[channel + o] : 0.0F);
    float* to =
        row.scratch + (start.phase * row.outputs + channel + o) * row.channel_stride + voxel;
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      StoreVector(hn::MulAdd(sum[o][v], scale, shift), to + v * kLanes);
    }
  }
}

// With few outputs, a loop over a few taps would cost as much as their products.
template <int kOutputs, int kVectors>
HWY_NOINLINE void ConvolveTile(const NarrowRow& row, const OutputPlane& plane,
                               const TileStart& start) {
  const int64_t taps = row.phases[start.phase].taps;
  if (taps == 3) return ConvolveTileWith<kOutputs, kVectors, 3>(row, plane, start);
  if (taps == 2) return ConvolveTileWith<kOutputs, kVectors, 2>(row, plane, start);
  if (taps == 1) return ConvolveTileWith<kOutputs, kVectors, 1>(row, plane, start);
  ConvolveTileWith<kOutputs, kVectors, 0>(row, plane, start);
}

// By outputs and then by vectors, both from one.
template <int... kIndices>
constexpr auto AllTiles(std::integer_sequence<int, kIndices...> /*indices*/) {
  constexpr int kRow = MostVectors(1);
  return std::array{
      ConvolveTile<kIndices / kRow + 1,
                   std::min(kIndices % kRow + 1, MostVectors(kIndices / kRow + 1))>...};
}

void Convolve(const NarrowRow& row, const OutputPlane& plane) {
  static constexpr auto kTiles =
      AllTiles(std::make_integer_sequence<int, kMaxOutputs * MostVectors(1)>());
  const int64_t phases = std::ssize(row.phases);
  const int64_t columns = CeilDiv(row.voxels, phases);
  const int64_t vectors = CeilDiv(columns, kLanes);
  const int64_t passes = CeilDiv(row.outputs, kMaxOutputs);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const Range channels = EvenPart(row.outputs, passes, pass);
    const int64_t most = MostVectors(channels.size());
    for (int64_t done = 0; done < vectors;) {
      // The last two tiles share their vectors evenly, since a short one runs slowly.
      const int64_t left = vectors - done;
      const int64_t size = left <= most ? left : std::min(most, (left + 1) / 2);
      const auto tile = kTiles[(channels.size() - 1) * MostVectors(1) + size - 1];
      for (int64_t phase = 0; phase < phases; ++phase) {
        tile(row, plane, {phase, channels.begin, done * kLanes});
      }
      done += size;
    }
  }
  float* voxels = row.scratch + phases * row.outputs * row.channel_stride;
  MergeChannels(row.scratch, columns, phases * row.outputs, row.channel_stride, voxels);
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
  static constexpr NarrowKernels kKernels = {kLanes, kMaxPermutedChannels, SplitChannels, Convolve};
  return kKernels;
}

}  // namespace cuboid
