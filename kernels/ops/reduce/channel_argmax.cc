#include "kernels/ops/reduce/channel_argmax.h"

#include <array>

#include "kernels/base/status.h"
#include "kernels/ops/loops/output_plane.h"
#include "kernels/ops/loops/voxel_loop.h"

namespace cuboid {
namespace {

constexpr int64_t kMaxClasses = int64_t{1} << 16;

TensorSpec LabelSpec(Shape shape) {
  const DataType type = shape.back() > 256 ? DataType::kUint16 : DataType::kUint8;
  shape.back() = 1;
  return {type, std::move(shape)};
}

class ChannelArgMaxKernel : public PlanewiseOperator {
 public:
  ChannelArgMaxKernel(const Machine& machine, const Shape& input)
      : PlanewiseOperator(LabelSpec(input)),
        input_(input),
        kernels_(KernelsFor<PointwiseKernels>(machine.isa)) {}

  void Run(const RunArguments& arguments) const override {
    ForEachVoxelRun(arguments.team, input_, arguments.planes, [&](int64_t plane, Range voxels) {
      std::array<uint16_t, 256> labels;
      for (int64_t first = voxels.begin; first < voxels.end; first += std::ssize(labels)) {
        const int64_t count = std::min<int64_t>(std::ssize(labels), voxels.end - first);
        kernels_.argmax(VoxelsOf(arguments.inputs[0], plane, first), count, input_.back(),
                        labels.data());
        if (output().type == DataType::kUint8) {
          std::copy_n(labels.begin(), count, arguments.output.at<uint8_t>(plane) + first);
        } else {
          std::copy_n(labels.begin(), count, arguments.output.at<uint16_t>(plane) + first);
        }
      }
    });
  }

 private:
  Shape input_;
  const PointwiseKernels& kernels_;
};

}  // namespace

TensorSpec op::ChannelArgMax::Output(Specs inputs) const {
  const TensorSpec& input = inputs[0];
  Require(input.type == DataType::kFp32 && input.rank() > 0 && input.shape.back() > 0 &&
              input.shape.back() <= kMaxClasses,
          "argmax needs FP32 scores for 1 to ", kMaxClasses, " classes, but has ", input.type,
          input.shape);
  return LabelSpec(input.shape);
}

OperatorPtr op::ChannelArgMax::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<ChannelArgMaxKernel>(target.machine, inputs[0].shape);
}

}  // namespace cuboid
