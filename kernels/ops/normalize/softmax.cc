#include "kernels/ops/normalize/softmax.h"

#include <Eigen/Core>
#include <memory>

#include "kernels/ops/loops/along_axis.h"
#include "kernels/simd/row_kernels.h"

namespace cuboid {
namespace {

// For FP32 lines whose elements abut.
class RowSoftmax final : public AlongAxisOperator {
 public:
  RowSoftmax(const Machine& machine, const TensorSpec& input, int axis)
      : AlongAxisOperator(input, axis, input.type, input.shape.at(axis)),
        kernels_(KernelsFor<RowKernels>(machine.isa)) {}

  void Run(const RunArguments& arguments) const override {
    ForEachBundle<float, float>(arguments, [&](const float* input, float* output, int64_t) {
      kernels_.scale(output, length(), kernels_.exponentiate(input, {}, length(), output));
    });
  }

 private:
  const RowKernels& kernels_;
};

template <typename T>
class SoftmaxKernel final : public AlongAxisOperator {
 public:
  SoftmaxKernel(const TensorSpec& input, int axis)
      : AlongAxisOperator(input, axis, input.type, input.shape.at(axis)) {}

  void Run(const RunArguments& arguments) const override {
    ForEachBundle<T, T>(arguments, [&](const T* input, T* output, int64_t lines) {
      InterleavedLines(input, output, lines);
    });
  }

 private:
  using Vector = Eigen::Array<T, Eigen::Dynamic, 1>;
  template <typename Element>
  using Bundle = Eigen::Array<Element, Eigen::Dynamic, 1, Eigen::ColMajor, kMaxLines>;

  // Eigen treats the unaligned ends of an array with other code, which rounds differently. An
  // aligned copy keeps the result the same wherever the planes lie.
  static void Exponentiate(T* values, int64_t count) {
    for (int64_t begin = 0; begin < count; begin += kMaxLines) {
      Eigen::Map<Vector> part(values + begin, std::min(kMaxLines, count - begin));
      const Bundle<T> powers = part.exp();
      part = powers;
    }
  }

  void InterleavedLines(const T* input, T* output, int64_t lines) const {
    const auto in = [&](int64_t i) {
      return Eigen::Map<const Vector>(input + i * stride(), lines);
    };
    const auto out = [&](int64_t i) { return Eigen::Map<Vector>(output + i * stride(), lines); };
    Bundle<T> largest = in(0);
    for (int64_t i = 1; i < length(); ++i) largest = largest.max(in(i));
    Bundle<double> sums = Bundle<double>::Zero(lines);
    for (int64_t i = 0; i < length(); ++i) {
      out(i) = in(i)-largest;
      Exponentiate(out(i).data(), lines);
      sums += out(i).template cast<double>();
    }
    const Bundle<T> factors = sums.inverse().template cast<T>();
    for (int64_t i = 0; i < length(); ++i) out(i) *= factors;
  }
};

}  // namespace

TensorSpec op::Softmax::Output(Specs inputs) const {
  Require(IsFloat(inputs[0].type), "only floating-point types are supported");
  Require(axis >= 0 && axis < inputs[0].rank(), "the shape ", inputs[0].shape, " has no axis ",
          axis);
  return inputs[0];
}

OperatorPtr op::Softmax::Choose(const Target& target, Specs inputs) const {
  if (inputs[0].type == DataType::kFp32 &&
      ElementCount(std::span(inputs[0].shape).subspan(axis + 1)) == 1) {
    return std::make_shared<RowSoftmax>(target.machine, inputs[0], axis);
  }
  return VisitFloatType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<SoftmaxKernel<T>>(inputs[0], axis);
  });
}

}  // namespace cuboid
