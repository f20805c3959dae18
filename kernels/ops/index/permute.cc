#include "kernels/ops/index/permute.h"

#include <memory>

#include "kernels/ops/strided_copy/strided_copy.h"

namespace cuboid {
namespace {

class PermuteAxes final : public Operator {
 public:
  PermuteAxes(const Machine& machine, const TensorSpec& input, const AxisOrder& order)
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

OperatorPtr PlanPermute(const Machine& machine, const TensorSpec& input, const AxisOrder& order) {
  return std::make_shared<PermuteAxes>(machine, input, order);
}

}  // namespace cuboid
