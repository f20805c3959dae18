#include "kernels/ops/conv/int16_filter.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/base/memory.h"

namespace cuboid {
namespace {

// The length for a column of `terms` weights. Rounding adds up to a half to each term of a row or a
// column, and a row's length is itself computed in FP32.
double ColumnLength(int64_t terms) {
  const double rounding = std::sqrt(static_cast<double>(terms)) / 2;
  return std::numeric_limits<int32_t>::max() / (kInputLength * 1.001 + rounding) - rounding;
}

}  // namespace

WeightBatch ReadBatch(const ConvProblem& problem, const float* tap, int64_t input,
                      int64_t first_output) {
  const float* from = tap + input * problem.input_stride;
  WeightBatch batch = WeightBatch::Zero();
  for (int64_t o = first_output; o < std::min(first_output + kBatchOutputs, problem.outputs); ++o) {
    batch[o - first_output] = from[o * problem.output_stride];
  }
  return batch;
}

Int16Filter::Int16Filter(const ConvProblem& problem, int64_t lanes, int64_t matrices, int64_t taps)
    : problem_(problem),
      lanes_(lanes),
      matrices_(matrices),
      taps_(taps),
      padded_inputs_(RoundUp(problem.inputs, lanes)),
      vector_floats_((1 + taps * padded_inputs_ / 2) * lanes),
      matrix_floats_(CheckedMul(vector_floats_, CeilDiv(problem.outputs, lanes))),
      bytes_(RoundUp(CheckedMul(matrix_floats_, matrices * 4) + padded_inputs_ * 4, kCacheLine)) {}

Int16Matrix Int16Filter::Matrix(const std::byte* packed, int64_t index) const {
  const auto* floats = reinterpret_cast<const float*>(packed);
  return {floats + matrices_ * matrix_floats_, floats + index * matrix_floats_, taps_,
          problem_.inputs, problem_.outputs};
}

// An input's factor follows the length of all its weights, so that the balanced inputs follow the
// results. A weight that is not finite makes every row so.
void Int16Filter::WriteBalance(const Team& team, const float* filter, float* balance) const {
  // Rows whose squares overflow are computed in FP32, but those that underflow would pass for
  // zeros. This moves the first limit down to results of 1e10, and the second to 1e-25.
  constexpr double kLift = 1 << 30;
  ParallelFor(team, problem_.inputs, [&](int64_t input, int) {
    double squares = 0;
    for (int64_t tap = 0; tap < problem_.geometry.taps(); ++tap) {
      const float* weights = filter + problem_.TapOffset(tap);
      for (int64_t first = 0; first < problem_.outputs; first += kBatchOutputs) {
        squares += ReadBatch(problem_, weights, input, first).square().sum();
      }
    }
    balance[input] = static_cast<float>(std::sqrt(squares) * kLift);
  });
}

void Int16Filter::Pack(const Team& team, const float* filter, const Reader& read,
                       std::byte* packed) const {
  std::memset(packed, 0, bytes_);
  auto* floats = reinterpret_cast<float*>(packed);
  float* balance = floats + matrices_ * matrix_floats_;
  WriteBalance(team, filter, balance);
  const double length = ColumnLength(taps_ * problem_.inputs);
  ParallelFor(team, CeilDiv(problem_.outputs, kBatchOutputs), [&](int64_t task, int) {
    const int64_t first = task * kBatchOutputs;
    std::vector<WeightBatch> weights(matrices_);
    // Reading the weights twice costs less than keeping them.
    const auto for_each_weight = [&](const auto& visit) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        for (int64_t input = 0; input < problem_.inputs; ++input) {
          if (!std::isnormal(balance[input])) continue;
          read(tap, input, first, weights);
          const double factor = 1 / double{balance[input]};
          for (int64_t m = 0; m < matrices_; ++m) {
            visit(m, tap * padded_inputs_ + input, WeightBatch(weights[m] * factor));
          }
        }
      }
    };
    std::vector<WeightBatch> squares(matrices_, WeightBatch::Zero());
    std::vector<WeightBatch> largest = squares;
    for_each_weight([&](int64_t m, int64_t /*term*/, const WeightBatch& batch) {
      squares[m] += batch.square();
      largest[m] = largest[m].max(batch.abs());
    });

    const int64_t first_vector = first / (2 * lanes_) * 2;
    const int64_t width =
        std::min<int64_t>(CeilDiv(problem_.outputs, lanes_) - first_vector, 2) * lanes_;
    float* columns = floats + first_vector * vector_floats_ + first % (2 * lanes_);
    std::vector<WeightBatch> factors(matrices_);
    for (int64_t m = 0; m < matrices_; ++m) {
      const WeightBatch steps = (squares[m].sqrt() / length).max(largest[m] / 32767);
      factors[m] = (steps > 0).select(steps.inverse(), 0);
      std::copy_n(steps.cast<float>().eval().data(), kBatchOutputs, columns + m * matrix_floats_);
    }
    for_each_weight([&](int64_t m, int64_t term, const WeightBatch& batch) {
      const WeightBatch rounded = (batch * factors[m]).rint();
      auto* to = reinterpret_cast<int16_t*>(columns + m * matrix_floats_ + (1 + term / 2) * width);
      for (int64_t o = 0; o < kBatchOutputs; ++o) {
        to[2 * o + term % 2] = static_cast<int16_t>(rounded[o]);
      }
    });
  });
}

}  // namespace cuboid
