#include "kernels/ops/pool/pool.h"

#include <Eigen/Core>
#include <limits>

#include "kernels/base/status.h"
#include "kernels/ops/loops/output_plane.h"
#include "kernels/ops/stencil/region_fp64.h"

namespace cuboid {
namespace {

class PoolKernel : public StencilOperator {
 public:
  PoolKernel(const Machine& machine, const StencilGeometry& geometry, const TensorSpec& input,
             const PoolOptions& options)
      : StencilOperator(
            machine, geometry, {input.type, geometry.OutputShape(input.shape[4])}, 1,
            static_cast<double>(geometry.taps()) * static_cast<double>(CeilDiv(input.shape[4], 8))),
        options_(options),
        channels_(input.shape[4]),
        kernels_(KernelsFor<ChannelwiseKernels>(machine.isa)) {}

 private:
  void RunRegion(const RunArguments& arguments, const StencilBlock& block,
                 const StencilRegion& region, int64_t input_offset) const override {
    const auto divisor = static_cast<double>(options_.count_include_pad
                                                 ? region.padded_taps
                                                 : region.tap_row_count * region.taps_per_row);
    if (output().type == DataType::kFp64) {
      ForEachVoxel(arguments, block, region, input_offset,
                   [&](const double* from, double* to) { PoolFp64(region, divisor, from, to); });
      return;
    }
    const float* input = arguments.inputs[0].at<const float>(0) + input_offset;
    const OutputPlane plane = OutputPlaneOf(arguments, output().shape, block.plane);
    if (options_.kind == PoolOptions::Kind::kMax) {
      kernels_.maximum(region, input, channels_, plane);
    } else {
      kernels_.scaled_sum(region, input, static_cast<float>(1 / divisor), channels_, plane);
    }
  }

  void PoolFp64(const StencilRegion& region, double divisor, const double* from, double* to) const {
    const auto tap = [&](int64_t offset) { return Eigen::ArrayXd::Map(from + offset, channels_); };
    auto result = Eigen::ArrayXd::Map(to, channels_);
    if (options_.kind == PoolOptions::Kind::kMax) {
      result = -std::numeric_limits<double>::infinity();
      ForEachTap(region, [&](int64_t, int64_t offset) {
        result = (tap(offset) > result || tap(offset).isNaN()).select(tap(offset), result);
      });
    } else {
      result = 0;
      ForEachTap(region, [&](int64_t, int64_t offset) { result += tap(offset); });
      result /= divisor;
    }
  }

  PoolOptions options_;
  int64_t channels_;
  const ChannelwiseKernels& kernels_;
};

StencilGeometry GeometryOf(const TensorSpec& input, const PoolOptions& options) {
  return StencilGeometry::Plan(input.shape, options.size, options.stencil, "window");
}

}  // namespace

TensorSpec op::Pool::Output(Specs inputs) const {
  const TensorSpec& input = inputs[0];
  Require(input.type == DataType::kFp32 || input.type == DataType::kFp64,
          "the input must be FP32 or FP64, but is ", input.type);
  const StencilGeometry geometry = GeometryOf(input, options);
  for (const StencilAxis& axis : geometry.axes) {
    for (const TapSegment& segment : SegmentsOf(axis)) {
      Require(options.count_include_pad || segment.taps.count > 0,
              "the padding is so large that a window lies wholly on it");
    }
  }
  return {input.type, geometry.OutputShape(input.shape[4])};
}

OperatorPtr op::Pool::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<PoolKernel>(target.machine, GeometryOf(inputs[0], options), inputs[0],
                                      options);
}

std::optional<AxisSource> op::Pool::Source(int axis, Specs inputs) const {
  return StencilSource(GeometryOf(inputs[0], options), axis);
}

}  // namespace cuboid
