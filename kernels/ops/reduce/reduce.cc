#include "kernels/ops/reduce/reduce.h"

#include <array>
#include <limits>
#include <memory>

#include "kernels/ops/elementwise/scalar_math.h"
#include "kernels/ops/loops/along_axis.h"

namespace cuboid {
namespace {

template <typename T>
class ReduceKernel final : public AlongAxisOperator {
 public:
  ReduceKernel(const TensorSpec& input, int axis, Reduction reduction)
      : AlongAxisOperator(input, axis, input.type, 1), reduction_(reduction) {}

  void Run(const RunArguments& arguments) const override {
    using Limits = std::numeric_limits<T>;
    using Wide = std::conditional_t<std::is_integral_v<T>, T, double>;
    if (reduction_ == Reduction::kMax) {
      Fold<T>(arguments, Limits::has_infinity ? -Limits::infinity() : Limits::min(), 1,
              [](T a, T b) { return scalar::Max(a, b); });
    } else if (reduction_ == Reduction::kMin) {
      Fold<T>(arguments, Limits::has_infinity ? Limits::infinity() : Limits::max(), 1,
              [](T a, T b) { return scalar::Min(a, b); });
    } else if (reduction_ == Reduction::kProduct) {
      Fold<Wide>(arguments, 1, 1, [](Wide a, Wide b) { return scalar::Mul(a, b); });
    } else {
      Fold<Wide>(arguments, 0, reduction_ == Reduction::kMean ? length() : 1,
                 [](Wide a, Wide b) { return scalar::Add(a, b); });
    }
  }

 private:
  template <typename Total, typename Combine>
  void Fold(const RunArguments& arguments, Total start, Total divisor, Combine combine) const {
    ForEachBundle<T, T>(arguments, [&](const T* input, T* output, int64_t lines) {
      std::array<Total, kMaxLines> totals;
      std::fill_n(totals.begin(), lines, start);
      for (int64_t i = 0; i < length(); ++i) {
        const T* values = input + i * stride();
#pragma omp simd
        for (int64_t k = 0; k < lines; ++k) totals[k] = combine(totals[k], values[k]);
      }
      for (int64_t k = 0; k < lines; ++k) output[k] = static_cast<T>(totals[k] / divisor);
    });
  }

  Reduction reduction_;
};

template <typename T>
class ArgMaxKernel final : public AlongAxisOperator {
 public:
  ArgMaxKernel(const TensorSpec& input, int axis, bool last)
      : AlongAxisOperator(input, axis, DataType::kInt64, 1), last_(last) {}

  void Run(const RunArguments& arguments) const override {
    const auto beats = [](T a, T b) { return !scalar::IsNan(b) && !(a <= b); };
    ForEachBundle<T, int64_t>(arguments, [&](const T* input, int64_t* output, int64_t lines) {
      std::array<T, kMaxLines> best;
      std::copy_n(input, lines, best.begin());
      std::fill_n(output, lines, 0);
      for (int64_t i = 1; i < length(); ++i) {
        for (int64_t k = 0; k < lines; ++k) {
          const T value = input[i * stride() + k];
          if (last_ ? beats(best[k], value) : !beats(value, best[k])) continue;
          best[k] = value;
          output[k] = i;
        }
      }
    });
  }

 private:
  bool last_;
};

}  // namespace

TensorSpec op::Reduce::Output(Specs inputs) const {
  const DataType type = inputs[0].type;
  Require(reduction != Reduction::kMean || IsFloat(type), "there is no mean in ", type);
  return WithLength(inputs[0], axis, 1);
}

OperatorPtr op::Reduce::Choose(const Target& /*target*/, Specs inputs) const {
  return VisitComputeType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<ReduceKernel<T>>(inputs[0], axis, reduction);
  });
}

TensorSpec op::ArgMax::Output(Specs inputs) const {
  TensorSpec output = WithLength({DataType::kInt64, inputs[0].shape}, axis, 1);
  Require(inputs[0].shape[axis] > 0, "an empty axis has no largest element");
  return output;
}

OperatorPtr op::ArgMax::Choose(const Target& /*target*/, Specs inputs) const {
  return VisitComputeType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<ArgMaxKernel<T>>(inputs[0], axis, last);
  });
}

}  // namespace cuboid
