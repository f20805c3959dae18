#include "kernels/ops/reduce/accumulate.h"

#include <array>
#include <memory>

#include "kernels/ops/elementwise/scalar_math.h"
#include "kernels/ops/loops/along_axis.h"

namespace cuboid {
namespace {

template <typename T>
class AccumulateKernel final : public AlongAxisOperator {
 public:
  AccumulateKernel(const TensorSpec& input, const op::Accumulate& options)
      : AlongAxisOperator(input, options.axis, input.type, input.shape[options.axis]),
        options_(options) {}

  void Run(const RunArguments& arguments) const override {
    using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
    ForEachBundle<T, T>(arguments, [&](const T* input, T* output, int64_t lines) {
      std::array<Total, kMaxLines> totals;
      std::fill_n(totals.begin(), lines, options_.product ? 1 : 0);
      for (int64_t i = 0; i < length(); ++i) {
        const int64_t at = (options_.reverse ? length() - 1 - i : i) * stride();
        for (int64_t k = 0; k < lines; ++k) {
          const Total before = totals[k];
          totals[k] = options_.product ? scalar::Mul<Total>(before, input[at + k])
                                       : scalar::Add<Total>(before, input[at + k]);
          output[at + k] = static_cast<T>(options_.exclusive ? before : totals[k]);
        }
      }
    });
  }

 private:
  op::Accumulate options_;
};

}  // namespace

TensorSpec op::Accumulate::Output(Specs inputs) const {
  WithLength(inputs[0], axis, 0);  // Checks the axis.
  return inputs[0];
}

OperatorPtr op::Accumulate::Choose(const Target& /*target*/, Specs inputs) const {
  return VisitComputeType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<AccumulateKernel<T>>(inputs[0], *this);
  });
}

}  // namespace cuboid
