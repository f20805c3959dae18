// Kernels that normalise one row of floats, which stays in the cache between their passes.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/simd/isa.h"

namespace cuboid {

// Rows are not empty, and `to` may be `from`.
struct RowKernels {
  // Softmax without its division: adds the `biases`, writes exp(x - largest x), and returns the
  // reciprocal of their sum.
  float (*exponentiate)(const float* from, std::span<const float* const> biases, int64_t length,
                        float* to);
  void (*scale)(float* row, int64_t length, float factor);
  // To a mean of 0 and, but for `epsilon`, a variance of 1.
  void (*standardize)(const float* from, int64_t length, float epsilon, float* to);

  template <Isa>
  static const RowKernels& Compiled();
};

}  // namespace cuboid
