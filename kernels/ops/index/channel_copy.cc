#include "kernels/ops/index/channel_copy.h"

#include <cstring>

#include "kernels/ops/loops/voxel_loop.h"

namespace cuboid {
namespace {

class ChannelCopy : public PlanewiseOperator {
 public:
  using PlanewiseOperator::PlanewiseOperator;

  bool TakesVoxelStrides() const override { return true; }

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 2); }

  void Run(const RunArguments& arguments) const override {
    const Shape& shape = output().shape;
    const int64_t size = SizeOf(output().type);
    const int64_t voxel_bytes = ChannelCount(shape) * size;
    const Planes& from = arguments.inputs[0];
    const Planes& to = arguments.output;
    ForEachVoxelRun(arguments, shape, [&](int64_t plane, Range voxels) {
      const auto* source = from.at<const std::byte>(plane);
      auto* target = to.at<std::byte>(plane);
      for (int64_t voxel = voxels.begin; voxel < voxels.end; ++voxel) {
        std::memcpy(target + voxel * to.voxel_stride * size,
                    source + voxel * from.voxel_stride * size, voxel_bytes);
      }
    });
  }
};

}  // namespace

OperatorPtr PlanChannelCopy(const TensorSpec& input) {
  return std::make_shared<ChannelCopy>(input);
}

}  // namespace cuboid
