#include "kernels/ops/elementwise/pointwise.h"

#include "kernels/base/status.h"
#include "kernels/ops/loops/output_plane.h"
#include "kernels/ops/loops/voxel_loop.h"

namespace cuboid {
namespace {

class PointwiseKernel : public VoxelOperator {
 public:
  PointwiseKernel(const Machine& machine, const TensorSpec& spec)
      : VoxelOperator(spec), kernels_(KernelsFor<PointwiseKernels>(machine.isa)) {}

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 4); }

  void RunVoxels(const RunArguments& arguments, int64_t plane, Range voxels) const override {
    const Shape& shape = output().shape;
    const int64_t channels = ChannelCount(shape);
    // The kernel passes over its voxels once for each few channels, so they should stay in cache.
    const int64_t block = std::max<int64_t>(4, 2048 / channels);
    const OutputPlane target = OutputPlaneOf(arguments, shape, plane);
    for (int64_t first = voxels.begin; first < voxels.end; first += block) {
      kernels_.finish(target, {.values = VoxelsOf(arguments.inputs[0], plane, first),
                               .count = std::min(block, voxels.end - first),
                               .first_voxel = first,
                               .channels = channels,
                               .voxels_ahead = arguments.wanted_next ? 0 : block});
    }
  }

 private:
  const PointwiseKernels& kernels_;
};

}  // namespace

TensorSpec op::Pointwise::Output(Specs inputs) const {
  Require(inputs[0].type == DataType::kFp32, "the input must be FP32, but is ", inputs[0].type);
  return inputs[0];
}

OperatorPtr op::Pointwise::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<PointwiseKernel>(target.machine, inputs[0]);
}

}  // namespace cuboid
