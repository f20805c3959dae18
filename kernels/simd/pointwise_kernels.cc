#include <cmath>
#include <tuple>

#include "kernels/simd/activation_math.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/running_moments.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

using Kind = Activation::Kind;

// Finishes kVectors vectors of channels, the last of them with `lanes` lanes, for every voxel.
// The channels' operands stay in registers meanwhile.
template <Kind kKind, int kVectors, bool kPartial>
HWY_INLINE void FinishColumn(const OutputPlane& plane, const Sums& sums, int64_t offset,
                             int64_t lanes) {
  const int64_t channel = sums.first_channel + offset;
  const float alpha = plane.activation.alpha;
  const float beta = plane.activation.beta;
  Vector scale[kVectors];
  Vector shift[kVectors];
  Vector slope[kVectors];
  CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t at = channel + int64_t{v} * kLanes;
    scale[v] = plane.scale ? LoadLanes<kPartial>(plane.scale + at, lanes) : Splat(1);
    shift[v] = plane.shift ? LoadLanes<kPartial>(plane.shift + at, lanes) : Splat(-0.0F);
    slope[v] = kKind == Kind::kPRelu ? LoadLanes<kPartial>(plane.slope + at, lanes) : Splat(alpha);
  }
  // Copies, because vector stores may alias anything.
  const auto [output, residual, late] =
      std::tuple(plane.output, plane.residual, plane.late_residual);
  const bool streaming = plane.streaming;
  const Sums run = sums;
  const float* values = run.values.data + offset;
  for (int64_t i = 0; i < run.count; ++i, values += run.values.stride) {
    const int64_t voxel = run.voxels ? run.voxels[i] : run.first_voxel + i;
    if (voxel < 0) continue;
    if (const int64_t ahead = run.voxels_ahead; ahead > 0) {
      CUBOID_UNROLL for (int64_t c = 0; c < int64_t{kVectors} * kLanes; c += kLineFloats) {
        Prefetch<2>(values, ahead * run.values.stride + c);
        if (residual.data)
          Prefetch<2>(residual.data, (voxel + ahead) * residual.stride + channel + c);
        if (!streaming) Prefetch<2>(output.data, (voxel + ahead) * output.stride + channel + c);
      }
    }
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t lane = int64_t{v} * kLanes;
      Vector x = hn::MulAdd(LoadLanes<kPartial>(values + lane, lanes), scale[v], shift[v]);
      if (residual.data) {
        x += LoadLanes<kPartial>(residual.data + voxel * residual.stride + channel + lane, lanes);
      }
      x = Activate<kKind>(x, slope[v], alpha, beta);
      if (late.data) {
        x += LoadLanes<kPartial>(late.data + voxel * late.stride + channel + lane, lanes);
      }
      float* to = output.data + voxel * output.stride + channel + lane;
      if (kPartial) {
        StoreFirst(x, to, lanes);
      } else if (streaming) {
        hn::Stream(x, kFloats, to);
      } else {
        StoreVector(x, to);
      }
    }
  }
}

template <Kind kKind>
HWY_NOINLINE void FinishAs(const OutputPlane& plane, const Sums& sums) {
  int64_t offset = 0;
  for (; offset + int64_t{2} * kLanes <= sums.channels; offset += int64_t{2} * kLanes) {
    FinishColumn<kKind, 2, false>(plane, sums, offset, kLanes);
  }
  if (offset + kLanes <= sums.channels) {
    FinishColumn<kKind, 1, false>(plane, sums, offset, kLanes);
    offset += kLanes;
  }
  if (kLanes > 1 && offset < sums.channels) {
    FinishColumn<kKind, 1, true>(plane, sums, offset, sums.channels - offset);
  }
}

void FinishByChannel(const OutputPlane& plane, const Sums& sums) {
  using Function = void (*)(const OutputPlane&, const Sums&);
  static constexpr Function kFunctions[] = {
      FinishAs<Kind::kNone>,     FinishAs<Kind::kRelu>, FinishAs<Kind::kLeakyRelu>,
      FinishAs<Kind::kPRelu>,    FinishAs<Kind::kClip>, FinishAs<Kind::kElu>,
      FinishAs<Kind::kSigmoid>,  FinishAs<Kind::kTanh>, FinishAs<Kind::kGelu>,
      FinishAs<Kind::kGeluTanh>, FinishAs<Kind::kErf>,  FinishAs<Kind::kExp>};
  kFunctions[static_cast<int>(plane.activation.kind)](plane, sums);
}

// Whether the run is one stretch of floats that are all treated alike.
bool IsFlat(const OutputPlane& plane, const Sums& sums) {
  const int64_t channels = sums.channels;
  return !sums.voxels && !plane.scale && !plane.shift && !plane.slope &&
         sums.values.stride == channels && plane.output.stride == channels &&
         (!plane.residual.data || plane.residual.stride == channels) &&
         (!plane.late_residual.data || plane.late_residual.stride == channels);
}

void AddMoments(Voxels<const float> input, int64_t count, int64_t channels,
                const Moments& moments) {
  constexpr int64_t kRun = 128;
  constexpr int kTogether = 4;
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t run = std::min(kRun, count - first);
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t lanes = std::min<int64_t>(kLanes, channels - channel);
      const float* from = input.data + first * input.stride + channel;
      RunningMoments running;
      for (int64_t i = 0; i < run; i += kTogether) {
        Vector values[kTogether][1];
        CUBOID_UNROLL for (int m = 0; m < kTogether; ++m) {
          Prefetch<2>(from, (i + m + kRun) * input.stride);
          values[m][0] = LoadFirst(from + std::min(i + m, run - 1) * input.stride, lanes);
        }
        running.Add(values, std::min<int64_t>(kTogether, run - i));
      }
      running.AddTo(moments, {channel, channel + lanes});
    }
  }
}

uint16_t FirstLargestOrNan(const float* scores, int64_t channels) {
  int64_t best = 0;
  for (int64_t c = 1; c < channels && !std::isnan(scores[best]); ++c) {
    if (!(scores[c] <= scores[best])) best = c;
  }
  return static_cast<uint16_t>(best);
}

// For at least a vector of channels, of which the last overlaps the one before. Which vector holds
// the winner is unpredictable, so nothing branches on it.
HWY_INLINE uint16_t FirstLargestOfMany(const float* scores, int64_t channels) {
  const int64_t last = channels - kLanes;
  Vector largest = LoadVector(scores + last);
  Vector sum = largest;
  for (int64_t c = 0; c < last; c += kLanes) {
    largest = hn::Max(largest, LoadVector(scores + c));
    sum = sum + LoadVector(scores + c);
  }
  if (!hn::AllTrue(kFloats, hn::Eq(sum, sum))) return FirstLargestOrNan(scores, channels);
  largest = hn::MaxOfLanes(kFloats, largest);
  const Vector none = Splat(static_cast<float>(channels));
  Vector index = hn::Iota(kFloats, 0);
  Vector first = hn::IfThenElse(hn::Eq(LoadVector(scores + last), largest),
                                index + none - Splat(kLanes), none);
  for (int64_t c = 0; c < last; c += kLanes, index = index + Splat(kLanes)) {
    first = hn::Min(first, hn::IfThenElse(hn::Eq(LoadVector(scores + c), largest), index, none));
  }
  return static_cast<uint16_t>(hn::GetLane(hn::MinOfLanes(kFloats, first)));
}

// For fewer channels, a vector of voxels at a time. Returns false, and does nothing, at a NaN.
HWY_INLINE bool FirstLargestOfFew(Voxels<const float> input, int64_t channels, uint16_t* indices) {
  const hn::RebindToSigned<Floats> integers;
  const auto offsets =
      hn::Iota(integers, 0) * hn::Set(integers, static_cast<int32_t>(input.stride));
  Vector largest = hn::GatherIndex(kFloats, input.data, offsets);
  Vector sum = largest;
  Vector best = Zeros();
  for (int64_t c = 1; c < channels; ++c) {
    const Vector scores = hn::GatherIndex(kFloats, input.data + c, offsets);
    best = hn::IfThenElse(hn::Gt(scores, largest), Splat(static_cast<float>(c)), best);
    largest = hn::Max(largest, scores);
    sum = sum + scores;
  }
  if (!hn::AllTrue(kFloats, hn::Eq(sum, sum))) return false;
  const hn::Rebind<uint16_t, Floats> narrow;
  hn::StoreU(hn::DemoteTo(narrow, hn::ConvertTo(integers, best)), narrow, indices);
  return true;
}

void ArgMax(Voxels<const float> input, int64_t count, int64_t channels, uint16_t* indices) {
  constexpr int64_t kMaxGatherStride = int64_t{1} << 20;
  for (int64_t voxel = 0; voxel < count;) {
    const float* scores = input.data + voxel * input.stride;
    if (channels >= kLanes) {
      indices[voxel++] = FirstLargestOfMany(scores, channels);
    } else if (voxel + kLanes <= count && input.stride < kMaxGatherStride &&
               FirstLargestOfFew({scores, input.stride}, channels, indices + voxel)) {
      voxel += kLanes;
    } else {
      indices[voxel++] = FirstLargestOrNan(scores, channels);
    }
  }
}

}  // namespace

void GeluInPlace(float* values, int vectors) {
  constexpr int kTogether = kRegisters / 4;
  for (; vectors >= kTogether; vectors -= kTogether, values += int64_t{kTogether} * kLanes) {
    Vector x[kTogether];
    CUBOID_UNROLL for (int64_t i = 0; i < kTogether; ++i) x[i] = LoadVector(values + i * kLanes);
    Gelu(x);
    CUBOID_UNROLL for (int64_t i = 0; i < kTogether; ++i) StoreVector(x[i], values + i * kLanes);
  }
  for (; vectors > 0; --vectors, values += kLanes) {
    StoreVector(Activate<Kind::kGelu>(LoadVector(values), Zeros(), 0, 0), values);
  }
}

void Finish(const OutputPlane& plane, const Sums& sums) {
  if (!IsFlat(plane, sums)) return FinishByChannel(plane, sums);
  // Regrouped into voxels of two vectors, few channels fill the lanes too.
  constexpr int64_t kWidth = int64_t{2} * kLanes;
  const int64_t first = sums.first_voxel * sums.channels + sums.first_channel;
  const int64_t floats = sums.count * sums.channels;
  const int64_t whole = floats / kWidth * kWidth;
  OutputPlane flat = plane;
  flat.output.stride = flat.residual.stride = flat.late_residual.stride = kWidth;
  const int64_t ahead = sums.voxels_ahead * sums.channels / kWidth;
  FinishByChannel(flat,
                  {{sums.values.data, kWidth}, whole / kWidth, nullptr, 0, first, kWidth, ahead});
  FinishByChannel(flat,
                  {{sums.values.data + whole, 0}, 1, nullptr, 0, first + whole, floats - whole});
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const PointwiseKernels& PointwiseKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr PointwiseKernels kKernels = {kLanes, Finish, AddMoments, ArgMax};
  return kKernels;
}

}  // namespace cuboid
