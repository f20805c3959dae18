// Two-level sums for large filters. Thousands of like terms, as a blur takes from the air of a CT
// scan, all round the same way in one FP32 sum; summed in parts, they stay accurate.
#pragma once

#include "kernels/base/shape.h"
#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

// How many of a filter's rows go into one part, or 0 if one sum will do. The 3x3x3 filters of
// networks always get one sum, because their terms differ in sign.
inline int64_t RowsPerPart(int64_t rows, int64_t terms_per_row) {
  constexpr int64_t kShortSum = 1024;
  constexpr int64_t kPartTerms = 256;
  return rows <= 9 || rows * terms_per_row <= kShortSum ? 0 : CeilDiv(kPartTerms, terms_per_row);
}

// Adds `part` to `total`, and clears it.
template <int kRows, int kVectors>
HWY_INLINE void MoveSums(Vector (&part)[kRows][kVectors], Vector (&total)[kRows][kVectors]) {
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) total[m][v] += part[m][v];
  }
  Clear(part);
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
