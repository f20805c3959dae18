#include "kernels/simd/resample_kernels.h"

#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// Does as many blocks of kVectors as fit from element `i` on, and returns where they end.
template <int kVectors>
HWY_INLINE int64_t CombineBlocks(const float* rows, int64_t stride, const float* weights, int taps,
                                 int64_t i, int64_t count, float* sums) {
  for (; i + int64_t{kVectors} * kLanes <= count; i += int64_t{kVectors} * kLanes) {
    Vector sum[1][kVectors];
    Clear(sum);
    const float* row = rows + i;
    for (int t = 0; t < taps; ++t, row += stride) {
      const Vector weight = Splat(weights[t]);
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        sum[0][v] = hn::MulAdd(weight, LoadVector(row + v * kLanes), sum[0][v]);
      }
    }
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      StoreVector(sum[0][v], sums + i + v * kLanes);
    }
  }
  return i;
}

void CombineRows(const float* rows, int64_t stride, const float* weights, int taps, int64_t count,
                 float* sums) {
  int64_t i = CombineBlocks<8>(rows, stride, weights, taps, 0, count, sums);
  i = CombineBlocks<4>(rows, stride, weights, taps, i, count, sums);
  i = CombineBlocks<1>(rows, stride, weights, taps, i, count, sums);
  if (i == count) return;
  Vector sum = Zeros();
  for (int t = 0; t < taps; ++t) {
    sum = hn::MulAdd(Splat(weights[t]), LoadFirst(rows + t * stride + i, count - i), sum);
  }
  StoreFirst(sum, sums + i, count - i);
}

template <bool kPartial>
void InterpolateAll(const RowsAround& around, const PointBetween* points, int64_t count,
                    int64_t channels, float* values) {
  const std::array<const float*, 4> rows = around.rows;
  Vector weights[4];
  CUBOID_UNROLL for (int r = 0; r < 4; ++r) weights[r] = Splat(around.weights[r]);
  for (int64_t p = 0; p < count; ++p, values += channels) {
    const PointBetween point = points[p];
    for (int64_t next = 0; next < channels; next += kLanes) {
      // The last vector overlaps the one before it.
      const int64_t c = kPartial ? 0 : std::min(next, channels - kLanes);
      Vector lower = Zeros();
      Vector upper = Zeros();
      CUBOID_UNROLL for (int r = 0; r < 4; ++r) {
        const float* row = rows[r] + c;
        lower = hn::MulAdd(weights[r], LoadLanes<kPartial>(row + point.lower, channels), lower);
        upper = hn::MulAdd(weights[r], LoadLanes<kPartial>(row + point.upper, channels), upper);
      }
      const Vector value =
          hn::MulAdd(Splat(point.lower_weight), lower, Splat(point.upper_weight) * upper);
      kPartial ? StoreFirst(value, values, channels) : StoreVector(value, values + c);
    }
  }
}

void InterpolatePoints(const RowsAround& around, const PointBetween* points, int64_t count,
                       int64_t channels, float* values) {
  (channels < kLanes ? InterpolateAll<true> : InterpolateAll<false>)(around, points, count,
                                                                     channels, values);
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const ResampleKernels& ResampleKernels::Compiled<kCompiledIsa>() {
  static constexpr ResampleKernels kKernels = {HWY_NAMESPACE::CombineRows,
                                               HWY_NAMESPACE::InterpolatePoints};
  return kKernels;
}

}  // namespace cuboid
