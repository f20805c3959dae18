#include "kernels/ops/index/permute.h"

#include <memory>

#include "kernels/ops/strided_copy/strided_copy.h"

namespace cuboid {
namespace {

class TransposeKernel final : public Operator {
 public:
  TransposeKernel(const Machine& machine, const TensorSpec& input, const AxisOrder& order)
      : Operator({input.type, Permute(input.shape, order)}),
        machine_(machine),
        copy_{SizeOf(input.type), output().shape, Permute(DenseStrides(input.shape), order),
              DenseStrides(output().shape)} {}

  void Run(const RunArguments& arguments) const override {
    Copy(machine_, arguments.team, copy_, arguments.inputs[0].data, arguments.output.data);
  }

 private:
  Machine machine_;
  StridedCopy copy_;
};

}  // namespace

TensorSpec op::Transpose::Output(Specs inputs) const {
  return {inputs[0].type, Permute(inputs[0].shape, order)};
}

OperatorPtr op::Transpose::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<TransposeKernel>(target.machine, inputs[0], order);
}

std::optional<AxisSource> op::Transpose::Source(int axis, Specs /*inputs*/) const {
  return AxisSource{order[axis]};
}

}  // namespace cuboid
