#include "kernels/simd/row_kernels.h"

#include <cmath>
#include <limits>

#include "kernels/simd/activation_math.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// Vectors that go through a long chain of operations side by side, to hide its latency.
constexpr int kTogether = 4;
constexpr int64_t kGroupFloats = int64_t{kTogether} * kLanes;
// FP32 sums end after so many floats, and FP64 adds them up.
constexpr int64_t kPartFloats = 64 * kGroupFloats;

HWY_INLINE float SumOf(Vector x) { return hn::GetLane(hn::SumOfLanes(kFloats, x)); }

// These two take any `left` from 1 up: the floats from here to the row's end.
HWY_INLINE Vector LoadOr(const float* from, int64_t left, Vector beyond) {
  if (left >= kLanes) return LoadVector(from);
  return hn::IfThenElse(hn::FirstN(kFloats, left), LoadFirst(from, left), beyond);
}
HWY_INLINE void StoreUpTo(Vector value, float* to, int64_t left) {
  left >= kLanes ? StoreVector(value, to) : StoreFirst(value, to, left);
}

// For x <= 0. What would be subnormal is zero, and NaN passes on.
template <int kCount>
HWY_INLINE void ExponentialOfNegative(Vector (&x)[kCount]) {
  // Adding this leaves round(x / ln 2), with the exponent's bias, in the lowest bits.
  constexpr float kShifter = 12582912.0F + 127.0F;
  // 2 to a power from -1/2 to 1/2, within 2e-7.
  constexpr size_t kTerms = 6;
  constexpr float kSeries[kTerms] = {1.32647273e-3F, 9.67151299e-3F, 5.55073358e-2F,
                                     2.40222424e-1F, 6.93147004e-1F, 1};
  const hn::RebindToUnsigned<Floats> bits;
  Vector power[kCount];
  Vector series[kCount];
  CUBOID_UNROLL for (int i = 0; i < kCount; ++i) {
    // At this bound the exponent's bits are zero.
    x[i] = AtLeast(x[i] * Splat(1.44269504F), -127);
    const Vector shifted = x[i] + Splat(kShifter);
    x[i] -= shifted - Splat(kShifter);
    power[i] = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(bits, shifted)));
    series[i] = Splat(kSeries[0]);
  }
  CUBOID_UNROLL for (size_t k = 1; k < kTerms; ++k) {
    CUBOID_UNROLL for (int i = 0; i < kCount; ++i) {
      series[i] = hn::MulAdd(series[i], x[i], Splat(kSeries[k]));
    }
  }
  CUBOID_UNROLL for (int i = 0; i < kCount; ++i) x[i] = series[i] * power[i];
}

// Writes the row plus the biases, and returns the largest.
HWY_INLINE Vector AddBiases(const float* from, std::span<const float* const> biases, int64_t length,
                            float* to) {
  const Vector lowest = Splat(-std::numeric_limits<float>::infinity());
  Vector largest = lowest;
  int64_t at = 0;
  for (; at + kGroupFloats <= length; at += kGroupFloats) {
    Vector x[kTogether];
    CUBOID_UNROLL for (int64_t i = 0; i < kTogether; ++i) x[i] = LoadVector(from + at + i * kLanes);
    for (const float* bias : biases) {
      CUBOID_UNROLL for (int64_t i = 0; i < kTogether; ++i) x[i] +=
          LoadVector(bias + at + i * kLanes);
    }
    CUBOID_UNROLL for (int64_t i = 0; i < kTogether; ++i) StoreVector(x[i], to + at + i * kLanes);
    largest = hn::Max(largest, hn::Max(hn::Max(x[0], x[1]), hn::Max(x[2], x[3])));
  }
  for (; at < length; at += kLanes) {
    Vector x = LoadOr(from + at, length - at, lowest);
    for (const float* bias : biases) x += LoadOr(bias + at, length - at, Zeros());
    StoreUpTo(x, to + at, length - at);
    largest = hn::Max(largest, x);
  }
  return hn::MaxOfLanes(kFloats, largest);
}

float Exponentiate(const float* from, std::span<const float* const> biases, int64_t length,
                   float* to) {
  const Vector largest = AddBiases(from, biases, length, to);
  const Vector lowest = Splat(-std::numeric_limits<float>::infinity());
  double total = 0;
  for (int64_t at = 0; at < length;) {
    const int64_t end = std::min(at + kPartFloats, length);
    Vector sum = Zeros();
    for (; at + kGroupFloats <= end; at += kGroupFloats) {
      Vector x[kTogether];
      CUBOID_UNROLL for (int64_t i = 0; i < kTogether; ++i) {
        x[i] = LoadVector(to + at + i * kLanes) - largest;
      }
      ExponentialOfNegative(x);
      CUBOID_UNROLL for (int64_t i = 0; i < kTogether; ++i) StoreVector(x[i], to + at + i * kLanes);
      sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    for (; at < end; at += kLanes) {
      Vector x[] = {LoadOr(to + at, end - at, lowest) - largest};
      ExponentialOfNegative(x);
      StoreUpTo(x[0], to + at, end - at);
      sum += x[0];
    }
    total += SumOf(sum);
  }
  return static_cast<float>(1 / total);
}

void Scale(float* row, int64_t length, float factor) {
  for (int64_t at = 0; at < length; at += kLanes) {
    StoreUpTo(LoadOr(row + at, length - at, Zeros()) * Splat(factor), row + at, length - at);
  }
}

// The mean of term(x). `neutral` is an x whose term is zero.
template <typename Term>
HWY_INLINE float MeanOf(const float* row, int64_t length, Vector neutral, const Term& term) {
  double total = 0;
  for (int64_t at = 0; at < length;) {
    const int64_t end = std::min(at + kPartFloats, length);
    Vector sum = Zeros();
    for (; at < end; at += kLanes) sum += term(LoadOr(row + at, end - at, neutral));
    total += SumOf(sum);
  }
  return static_cast<float>(total / static_cast<double>(length));
}

void Standardize(const float* from, int64_t length, float epsilon, float* to) {
  // A rough mean is taken off first, so that a large offset costs no digits.
  const Vector rough = Splat(MeanOf(from, length, Zeros(), [](Vector x) HWY_ATTR { return x; }));
  const float rest = MeanOf(from, length, rough, [&](Vector x) HWY_ATTR { return x - rough; });
  const float squares =
      MeanOf(from, length, rough, [&](Vector x) HWY_ATTR { return (x - rough) * (x - rough); });
  const Vector factor = Splat(1 / std::sqrt(std::max(squares - rest * rest, 0.0F) + epsilon));
  for (int64_t at = 0; at < length; at += kLanes) {
    const Vector centred = LoadOr(from + at, length - at, rough) - rough - Splat(rest);
    StoreUpTo(centred * factor, to + at, length - at);
  }
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const RowKernels& RowKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr RowKernels kKernels = {Exponentiate, Scale, Standardize};
  return kKernels;
}

}  // namespace cuboid
