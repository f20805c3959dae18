#include "kernels/ops/conv/depthwise.h"

#include "kernels/base/text.h"
#include "kernels/ops/loops/output_plane.h"
#include "kernels/ops/stencil/stencil_operator.h"

namespace cuboid {
namespace {

class DepthwiseConv : public StencilOperator {
 public:
  DepthwiseConv(const Machine& machine, const ChannelwiseKernels& kernels,
                const ConvProblem& problem)
      : StencilOperator(machine, problem.geometry, problem.Output(), 1,
                        2 * problem.TapsPerOutput() *
                            static_cast<double>(CeilDiv(4 * problem.groups, kernels.width))),
        problem_(problem),
        tap_floats_(RoundUp(problem.groups, kernels.width)),
        kernels_(kernels) {}

  std::string algorithm() const override { return "depthwise"; }

  // It waits for memory, and neighbouring planes of one slab find their input in the cache.
  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    const bool shares_planes = geometry().axes[0].taps > geometry().axes[0].stride;
    return StencilOperator::SlabEnd(begin, std::max<int64_t>(wanted, shares_planes ? 4 : 1));
  }

  std::optional<Packing> packing() const override {
    return Packing{1, CheckedMul(geometry().taps(), tap_floats_ * 4),
                   problem_.PackingKey(StrCat("depthwise ", tap_floats_))};
  }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    ParallelFor(team, geometry().taps(), [&](int64_t tap, int) {
      const float* from = reinterpret_cast<const float*>(weights) + problem_.TapOffset(tap);
      float* to = reinterpret_cast<float*>(packed) + tap * tap_floats_;
      for (int64_t c = 0; c < tap_floats_; ++c) {
        to[c] = from[c % problem_.groups * problem_.group_stride];
      }
    });
  }

 private:
  void RunRegion(const RunArguments& arguments, const StencilBlock& block,
                 const StencilRegion& region, int64_t input_offset) const override {
    kernels_.depthwise(region, arguments.inputs[0].at<const float>(0) + input_offset,
                       reinterpret_cast<const float*>(arguments.packed_weights), problem_.groups,
                       OutputPlaneOf(arguments, output().shape, block.plane));
  }

  ConvProblem problem_;
  int64_t tap_floats_;
  const ChannelwiseKernels& kernels_;
};

}  // namespace

OperatorPtr PlanDepthwise(const Machine& machine, const ConvProblem& problem) {
  return std::make_shared<DepthwiseConv>(machine, KernelsFor<ChannelwiseKernels>(machine.isa),
                                         problem);
}

}  // namespace cuboid
