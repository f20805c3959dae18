#include "kernels/ops/normalize/layer_norm.h"

#include <algorithm>
#include <memory>

#include "kernels/ops/loops/output_plane.h"
#include "kernels/ops/loops/voxel_loop.h"
#include "kernels/simd/row_kernels.h"

namespace cuboid {
namespace {

class LayerNormKernel final : public VoxelOperator {
 public:
  LayerNormKernel(const Machine& machine, const TensorSpec& spec, float epsilon)
      : VoxelOperator(spec),
        epsilon_(epsilon),
        rows_(KernelsFor<RowKernels>(machine.isa)),
        pointwise_(KernelsFor<PointwiseKernels>(machine.isa)) {}

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 8); }

  void RunVoxels(const RunArguments& arguments, int64_t plane, Range voxels) const override {
    const Shape& shape = output().shape;
    const int64_t channels = ChannelCount(shape);
    // The epilogue works in place, on rows that are still in the first-level cache.
    const int64_t block = CeilDiv(2048, channels);
    OutputPlane target = OutputPlaneOf(arguments, shape, plane);
    target.streaming = false;
    const Voxels<const float> input = VoxelsOf(arguments.inputs[0], plane);
    const auto [results, stride] = target.output;
    for (int64_t first = voxels.begin; first < voxels.end; first += block) {
      const int64_t end = std::min(first + block, voxels.end);
      for (int64_t voxel = first; voxel < end; ++voxel) {
        rows_.standardize(input.data + voxel * input.stride, channels, epsilon_,
                          results + voxel * stride);
      }
      pointwise_.finish(target, {.values = {results + first * stride, stride},
                                 .count = end - first,
                                 .first_voxel = first,
                                 .channels = channels});
    }
  }

 private:
  float epsilon_;
  const RowKernels& rows_;
  const PointwiseKernels& pointwise_;
};

}  // namespace

OperatorPtr op::LayerNorm::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<LayerNormKernel>(target.machine, inputs[0], epsilon);
}

}  // namespace cuboid
