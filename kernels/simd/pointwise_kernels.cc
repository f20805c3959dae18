#include <limits>
#include <tuple>

#include "kernels/simd/activation_math.h"
#include "kernels/simd/finish.h"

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

void Flush() { hwy::FlushStream(); }

void AddMoments(Voxels<const float> input, int64_t count, int64_t channels, double* sums,
                double* squares) {
  // Short runs, summed about their first voxel, lose nothing to a large mean.
  constexpr int64_t kRun = 128;
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t run = std::min(kRun, count - first);
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t lanes = std::min<int64_t>(kLanes, channels - channel);
      const float* from = input.data + first * input.stride + channel;
      const Vector pivot = LoadFirst(from, lanes);
      Vector sum[2] = {Zeros(), Zeros()};
      Vector square[2] = {Zeros(), Zeros()};
      for (int64_t i = 0; i < run; i += 2) {
        CUBOID_UNROLL for (int j = 0; j < 2; ++j) {
          if (i + j == run) break;
          Prefetch<2>(from, (i + j + kRun) * input.stride);
          const Vector x = LoadFirst(from + (i + j) * input.stride, lanes) - pivot;
          sum[j] += x;
          square[j] = hn::MulAdd(x, x, square[j]);
        }
      }
      float totals[2][kLanes];
      StoreVector(sum[0] + sum[1], totals[0]);
      StoreVector(square[0] + square[1], totals[1]);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const double centre = from[lane];
        const double whole = centre * static_cast<double>(run) + totals[0][lane];
        sums[channel + lane] += whole;
        squares[channel + lane] += totals[1][lane] + centre * (whole + totals[0][lane]);
      }
    }
  }
}

HWY_INLINE Vector LoadScores(const float* from, int64_t remaining) {
  if (remaining >= kLanes) return LoadVector(from);
  return hn::IfThenElse(hn::FirstN(kFloats, remaining), LoadFirst(from, remaining),
                        Splat(-std::numeric_limits<float>::infinity()));
}

void ArgMax(Voxels<const float> input, int64_t count, int64_t channels, uint16_t* indices) {
  for (int64_t voxel = 0; voxel < count; ++voxel) {
    const float* scores = input.data + voxel * input.stride;
    Vector largest = LoadScores(scores, channels);
    for (int64_t c = kLanes; c < channels; c += kLanes) {
      largest = MaxOrNan(largest, LoadScores(scores + c, channels - c));
    }
    const bool has_nan = !hn::AllTrue(kFloats, hn::Eq(largest, largest));
    largest = hn::MaxOfLanes(kFloats, largest);
    // Backwards and without early exit, since which vector holds the winner is unpredictable.
    int64_t best = 0;
    for (int64_t c = (channels - 1) / kLanes * kLanes; c >= 0; c -= kLanes) {
      const Vector x = LoadScores(scores + c, channels - c);
      const intptr_t lane = hn::FindFirstTrue(kFloats, has_nan ? hn::IsNaN(x) : hn::Eq(x, largest));
      best = lane < 0 ? best : c + lane;
    }
    indices[voxel] = static_cast<uint16_t>(best);
  }
}

}  // namespace

void Finish(const OutputPlane& plane, const Sums& sums) {
  if (!IsFlat(plane, sums)) return FinishByChannel(plane, sums);
  // Regrouped into voxels of two vectors, few channels fill the lanes too.
  constexpr int64_t kWidth = int64_t{2} * kLanes;
  const int64_t first = sums.first_voxel * sums.channels + sums.first_channel;
  const int64_t floats = sums.count * sums.channels;
  const int64_t whole = floats / kWidth * kWidth;
  OutputPlane flat = plane;
  flat.output.stride = flat.residual.stride = flat.late_residual.stride = kWidth;
  FinishByChannel(flat, {{sums.values.data, kWidth}, whole / kWidth, nullptr, 0, first, kWidth});
  FinishByChannel(flat,
                  {{sums.values.data + whole, 0}, 1, nullptr, 0, first + whole, floats - whole});
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const PointwiseKernels& PointwiseKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr PointwiseKernels kKernels = {kLanes, Finish, Flush, AddMoments, ArgMax};
  return kKernels;
}

}  // namespace cuboid
