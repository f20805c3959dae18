// The float vector of the instruction set being compiled, and what Highway 1.0 lacks for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/simd/target.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));
constexpr int kRegisters = kCompiledIsa == Isa::kAvx512 || kCompiledIsa == Isa::kNeon ? 32 : 16;
constexpr int kLineFloats = 16;

#define CUBOID_UNROLL _Pragma("GCC unroll 32")

HWY_INLINE Vector Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector Zeros() { return hn::Zero(kFloats); }
HWY_INLINE Vector LoadVector(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void StoreVector(Vector value, float* to) { hn::StoreU(value, kFloats, to); }

// These two touch no memory beyond `count` floats. The other lanes load as zero.
HWY_INLINE Vector LoadFirst(const float* from, int64_t count) {
#if HWY_TARGET == HWY_AVX3
  return Vector{_mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from)};
#elif HWY_TARGET == HWY_AVX2
  return Vector{_mm256_maskload_ps(from, _mm256_castps_si256(hn::FirstN(kFloats, count).raw))};
#else
  float lanes[kLanes] = {};
  for (int i = 0; i < kLanes && i < count; ++i) lanes[i] = from[i];
  return LoadVector(lanes);
#endif
}

HWY_INLINE void StoreFirst(Vector value, float* to, int64_t count) {
#if HWY_TARGET == HWY_AVX3
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), value.raw);
#elif HWY_TARGET == HWY_AVX2
  // A masked store takes AMD's processors some forty operations.
  if (count == kLanes) return StoreVector(value, to);
  __m128 rest = _mm256_castps256_ps128(value.raw);
  if (count & 4) {
    _mm_storeu_ps(std::exchange(to, to + 4), rest);
    rest = _mm256_extractf128_ps(value.raw, 1);
  }
  if (count & 2) {
    _mm_storeu_si64(std::exchange(to, to + 2), _mm_castps_si128(rest));
    rest = _mm_movehl_ps(rest, rest);
  }
  if (count & 1) _mm_store_ss(to, rest);
#else
  float lanes[kLanes];
  StoreVector(value, lanes);
  for (int i = 0; i < kLanes && i < count; ++i) to[i] = lanes[i];
#endif
}

template <bool kPartial>
HWY_INLINE Vector LoadLanes(const float* from, int64_t count) {
  return kPartial ? LoadFirst(from, count) : LoadVector(from);
}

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

// One vector of outputs, from the sums that start at `first` and hold kFold inputs side by side.
// Four inputs are only ever folded into a single sum.
template <int kFold, int kVectors>
HWY_INLINE Vector Unfolded(const Vector (&sums)[kVectors], int first) {
  Vector sum = sums[first];
#if HWY_TARGET != HWY_SCALAR
  CUBOID_UNROLL for (int fold = kFold; fold > 1; fold /= 2) {
    const Vector high = first + 1 < kVectors ? sums[(first + 1) % kVectors] : Zeros();
    sum = hn::ConcatEven(kFloats, high, sum) + hn::ConcatOdd(kFloats, high, sum);
  }
#endif
  return sum;
}

template <int kRows, int kVectors>
HWY_INLINE void Clear(Vector (&sum)[kRows][kVectors]) {
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] = Zeros();
  }
}

// Hides a value's origin, so that the compiler neither unrolls by it nor keeps multiples of it in
// registers of their own.
HWY_INLINE int64_t Opaque(int64_t value) {
  asm("" : "+r"(value));
  return value;
}

// MulAdd for long unrolled code, where GCC would reorder it and spill the sums, or load an operand
// again for each use.
HWY_INLINE Vector MulAddInPlace(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = sum.raw;
  asm("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  return Vector{raw};
#else
  return hn::MulAdd(a, b, sum);
#endif
}

// The address may lie outside any buffer, so it is computed as an integer.
template <int kLocality>
HWY_INLINE void PrefetchAddress(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}
template <int kLocality = 3>
HWY_INLINE void Prefetch(const float* base, int64_t offset) {
  PrefetchAddress<kLocality>(reinterpret_cast<uintptr_t>(base) + offset * sizeof(float));
}

// The larger of the two, or NaN if either is.
HWY_INLINE Vector MaxOrNan(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(hn::Gt(b, a), hn::IsNaN(b)), b, a);
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
