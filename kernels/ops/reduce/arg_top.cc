#include "kernels/ops/reduce/arg_top.h"

#include <Eigen/Core>
#include <algorithm>
#include <memory>
#include <numeric>

#include "kernels/ops/elementwise/scalar_math.h"
#include "kernels/ops/loops/along_axis.h"

namespace cuboid {
namespace {

template <typename T>
class ArgTopKernel final : public AlongAxisOperator {
 public:
  ArgTopKernel(const TensorSpec& input, const op::ArgTop& options)
      : AlongAxisOperator(input, options.axis, DataType::kInt64, options.count),
        options_(options) {}

  void Run(const RunArguments& arguments) const override {
    ForEachBundle<T, int64_t>(arguments, [&](const T* input, int64_t* output, int64_t lines) {
      for (int64_t k = 0; k < lines; ++k) Select(input + k, output + k);
    });
  }

 private:
  // The output's line serves as a heap, with the worst of the best so far on top.
  void Select(const T* input, int64_t* output) const {
    const auto exceeds = [](T a, T b) { return !scalar::IsNan(b) && !(a <= b); };
    const auto is_better = [&](int64_t i, int64_t j) {
      const T a = input[(options_.largest ? i : j) * stride()];
      const T b = input[(options_.largest ? j : i) * stride()];
      return exceeds(a, b) || (!exceeds(b, a) && i < j);
    };
    Eigen::Map<Eigen::VectorX<int64_t>, 0, Eigen::InnerStride<>> best(
        output, options_.count, Eigen::InnerStride<>(stride()));
    std::iota(best.begin(), best.end(), 0);
    std::make_heap(best.begin(), best.end(), is_better);
    for (int64_t i = options_.count; i < length(); ++i) {
      if (!is_better(i, best[0])) continue;
      std::pop_heap(best.begin(), best.end(), is_better);
      best[options_.count - 1] = i;
      std::push_heap(best.begin(), best.end(), is_better);
    }
    std::sort_heap(best.begin(), best.end(), is_better);
  }

  op::ArgTop options_;
};

}  // namespace

TensorSpec op::ArgTop::Output(Specs inputs) const {
  TensorSpec output = WithLength({DataType::kInt64, inputs[0].shape}, axis, count);
  Require(count >= 0 && count <= inputs[0].shape[axis], "an axis of ", inputs[0].shape[axis],
          " does not have ", count, " elements");
  return output;
}

OperatorPtr op::ArgTop::Choose(const Target& /*target*/, Specs inputs) const {
  return VisitComputeType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<ArgTopKernel<T>>(inputs[0], *this);
  });
}

}  // namespace cuboid
