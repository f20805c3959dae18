#include "kernels/ops/scan/ranges.h"

#include <limits>
#include <memory>

#include "kernels/ops/scan/volume.h"

namespace cuboid::scan {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

void Empty(float* ranges, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    ranges[2 * i] = kInfinity;
    ranges[2 * i + 1] = -kInfinity;
  }
}

void Extend(float* range, float least, float most) {
  range[0] = std::min(range[0], least);
  range[1] = std::max(range[1], most);
}

class PlaneRangesOperator final : public PlanewiseOperator {
 public:
  PlaneRangesOperator(std::optional<int> axis, const TensorSpec& input, const TensorSpec& output)
      : PlanewiseOperator(output),
        axis_(axis),
        input_(input),
        row_(input.shape[3] * input.shape[4]),
        work_{3 * row_} {}

  int64_t ScratchBytes(int threads) const override { return work_.bytes(threads); }

  // A thread takes a whole plane.
  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    return PlanewiseOperator::SlabEnd(begin, RoundUp(wanted, 8));
  }

  void Run(const RunArguments& arguments) const override {
    ParallelFor(arguments.team, arguments.planes.size(), [&](int64_t task, int thread) {
      const int64_t plane = arguments.planes.begin + task;
      const std::byte* values = arguments.inputs[0].at<std::byte>(plane);
      float* work = work_.at(arguments.scratch, thread);
      float* ranges = arguments.output.at<float>(plane);
      const int64_t height = input_.shape[2];
      const int64_t channels = input_.shape[4];
      Empty(ranges, output().shape[3] * channels);
      if (axis_ != 1) return Measure(values, {0, height}, work, ranges);
      for (int64_t row = 0; row < height; ++row) {
        Measure(values, {row, row + 1}, work, ranges + row * channels * 2);
      }
    });
  }

 private:
  void Measure(const std::byte* plane, Range rows, float* work, float* ranges) const {
    float* least = work + row_;
    float* most = least + row_;
    std::fill_n(least, row_, kInfinity);
    std::fill_n(most, row_, -kInfinity);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* values = ReadValues(input_.type, plane, row * row_, row_, work);
#pragma omp simd
      for (int64_t i = 0; i < row_; ++i) {
        const float value = values[i];
        const float low = least[i];
        const float high = most[i];
        least[i] = value < low ? value : low;
        most[i] = value > high ? value : high;
      }
    }
    const int64_t kept = axis_ == 2 ? row_ : input_.shape[4];
    for (int64_t first = 0; first < row_; first += kept) {
      for (int64_t i = 0; i < kept; ++i) Extend(ranges + 2 * i, least[first + i], most[first + i]);
    }
  }

  std::optional<int> axis_;
  TensorSpec input_;
  int64_t row_;
  PerThread<float> work_;
};

class SliceRangesOperator final : public Operator {
 public:
  SliceRangesOperator(const TensorSpec& input, const TensorSpec& output)
      : Operator(output), found_(input.elements() / 2) {}

  void Run(const RunArguments& arguments) const override {
    const float* found = arguments.inputs[0].at<float>(0);
    float* ranges = arguments.output.at<float>(0);
    const int64_t count = output().elements() / 2;
    Empty(ranges, count);
    for (int64_t first = 0; first < found_; first += count, found += 2 * count) {
      for (int64_t i = 0; i < count; ++i) Extend(ranges + 2 * i, found[2 * i], found[2 * i + 1]);
    }
  }

 private:
  int64_t found_;
};

}  // namespace

TensorSpec PlaneRanges::Output(Specs inputs) const {
  RequireValues(inputs[0], kKind);
  const Shape& shape = inputs[0].shape;
  return {DataType::kFp32, {1, shape[1], 1, axis > 0 ? shape[1 + *axis] : 1, 2 * shape[4]}};
}

OperatorPtr PlaneRanges::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<PlaneRangesOperator>(axis, inputs[0], Output(inputs));
}

TensorSpec SliceRanges::Output(Specs inputs) const {
  const Shape& shape = inputs[0].shape;
  return {DataType::kFp32, {axis == 0 ? shape[1] : shape[3], shape[4] / 2, 2}};
}

OperatorPtr SliceRanges::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<SliceRangesOperator>(inputs[0], Output(inputs));
}

}  // namespace cuboid::scan
