// A filter as Int16Kernels read it: one or more matrices of rounded weights.
#pragma once

#include <Eigen/Core>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "kernels/ops/conv/problem.h"
#include "kernels/simd/int16.h"

namespace cuboid {

// The weights of eight neighbouring outputs.
inline constexpr int kBatchOutputs = 8;
using WeightBatch = Eigen::Array<double, kBatchOutputs, 1>;

class Int16Filter {
 public:
  // Gives each matrix's weights for one tap and one input, from `first_output` on. Outputs past the
  // last have zeros.
  using Reader = std::function<void(int64_t tap, int64_t input, int64_t first_output,
                                    std::span<WeightBatch> by_matrix)>;

  Int16Filter(const ConvProblem& problem, int64_t lanes, int64_t matrices, int64_t taps);

  int64_t bytes() const { return bytes_; }
  int64_t matrix_floats() const { return matrix_floats_; }
  Int16Matrix Matrix(const std::byte* packed, int64_t index = 0) const;

  void Pack(const Team& team, const float* filter, const Reader& read, std::byte* packed) const;

 private:
  void WriteBalance(const Team& team, const float* filter, float* balance) const;

  ConvProblem problem_;
  int64_t lanes_;
  int64_t matrices_;
  int64_t taps_;
  int64_t padded_inputs_;
  int64_t vector_floats_;  // Of a panel, for each of its vectors.
  int64_t matrix_floats_;
  int64_t bytes_;
};

inline bool AllowsInt16(const Machine& machine, const ConvProblem& problem) {
  return problem.precision == Precision::kFast && machine.has_int16_products && problem.groups == 1;
}

// The time of a vector of integer products over that of FP32 ones. AVX2 needs an addition as well.
inline double Int16ProductCost(const Machine& machine) {
  return machine.isa == Isa::kAvx512 ? 0.52 : 0.66;
}

// Some of a tap's own weights.
WeightBatch ReadBatch(const ConvProblem& problem, const float* tap, int64_t input,
                      int64_t first_output);

}  // namespace cuboid
