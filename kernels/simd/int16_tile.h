// The register tile of Int16Kernels: rounding a few rows of inputs, and multiplying them by a
// panel. For AVX2 and AVX-512 only.
#pragma once

#include "kernels/simd/int16.h"
#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

constexpr int kInt16Rows = kRegisters == 32 ? 12 : 6;
constexpr int kPairs = kLanes / 2;

// Two 16-bit integers travel as the bits of one float, so that the float helpers serve them too.
#if HWY_TARGET == HWY_AVX3
// Highway 1.0 has no target for VNNI that every such processor can run.
HWY_INLINE Vector AddPairProducts(Vector a, Vector b, Vector sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

HWY_INLINE void StoreRounded(Vector values, float* to) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(values.raw)));
}
#else
HWY_INLINE Vector AddPairProducts(Vector a, Vector b, Vector sum) {
  __m256 products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
      : "+x"(sum.raw), "=&x"(products)
      : "x"(a.raw), "x"(b.raw));
  return sum;
}

HWY_INLINE void StoreRounded(Vector values, float* to) {
  const __m256i whole = _mm256_cvtps_epi32(values.raw);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
}
#endif

// Lane i of the result is the sum of vector i's lanes.
template <int kCount, int kWidth = kLanes>
HWY_INLINE Vector SumEach(const Vector (&vectors)[kCount]) {
  if constexpr (kWidth == 1) {
    return vectors[0];
  } else {
    Vector halves[(kCount + 1) / 2];
    CUBOID_UNROLL for (int i = 0; i < kCount; i += 2) halves[i / 2] = Unfolded<2>(vectors, i);
    return SumEach<(kCount + 1) / 2, kWidth / 2>(halves);
  }
}

// Writes a vector of the rows' steps, which are what one integer stands for, and then the integers:
// [vector of inputs][kInt16Rows][kPairs]. `source.ForEachVector(visit)` calls visit(balance, load)
// for each vector of inputs, where load(m) gives that of row m. Returns the steps.
template <int kRows, typename Source>
HWY_INLINE Vector RoundRows(const Source& source, float* rounded) {
  // More than all the squares that are too small for a float.
  constexpr float kLeastSum = 1e-33F;
  Vector squares[kRows];
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) squares[m] = Zeros();
  source.ForEachVector([&](Vector balance, const auto& load) HWY_ATTR
                       __attribute__((always_inline)) {
                         CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
                           const Vector value = load(m) * balance;
                           squares[m] = hn::MulAdd(value, value, squares[m]);
                         }
                       });
  const Vector steps = hn::Sqrt(SumEach(squares) + Splat(kLeastSum)) * Splat(1 / kInputLength);
  StoreVector(steps, rounded);
  HWY_ALIGN float factors[kLanes];
  StoreVector(Splat(1) / steps, factors);
  Vector factor[kRows];
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) factor[m] = Splat(factors[Opaque(0) + m]);
  float* to = rounded + kLanes;
  source.ForEachVector([&](Vector balance, const auto& load) HWY_ATTR
                       __attribute__((always_inline)) {
                         CUBOID_UNROLL for (int64_t m = 0; m < kRows; ++m) {
                           StoreRounded(load(m) * balance * factor[m], to + m * kPairs);
                         }
                         to += int64_t{kInt16Rows} * kPairs;
                       });
  return steps;
}

// Adds the products of `vectors` vectors of inputs to integer sums, and moves `pairs` past them.
template <int kRows, int kVectors>
HWY_INLINE void AddProducts(const float*& pairs, const float* weights, int64_t vectors,
                            PrefetchQueue& queue, Vector (&sum)[kRows][kVectors]) {
  constexpr int64_t kWeightsAhead = 1024;
  const int64_t pace = queue.pace;
  do {
    const float* wanted = queue.Take(kLanes, weights);
    const float* end = pairs + Opaque(kPairs);
    do {
      Prefetch<2>(wanted, 0);
      Prefetch<2>(wanted, pace);
      wanted += 2 * pace;
      CUBOID_UNROLL for (int i = 0; i < kVectors * kLanes; i += kLineFloats) {
        Prefetch(weights, kWeightsAhead + i);
      }
      Vector w[kVectors];
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) w[v] = LoadVector(weights + v * kLanes);
      CUBOID_UNROLL for (int64_t m = 0; m < kRows; ++m) {
        const Vector pair = Splat(pairs[m * kPairs]);
        CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
          sum[m][v] = AddPairProducts(pair, w[v], sum[m][v]);
        }
      }
      weights += int64_t{kVectors} * kLanes;
    } while (++pairs != end);
    pairs += int64_t{kInt16Rows - 1} * kPairs;
  } while (--vectors > 0);
}

// From integer sums to results.
template <int kRows, int kVectors>
HWY_INLINE void Rescale(const float* row_steps, const float* column_steps,
                        Vector (&sum)[kRows][kVectors]) {
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
    const Vector step = Splat(row_steps[m]);
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      const Vector whole =
          hn::ConvertTo(kFloats, hn::BitCast(hn::RebindToSigned<Floats>(), sum[m][v]));
      sum[m][v] = whole * LoadVector(column_steps + v * kLanes) * step;
    }
  }
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
