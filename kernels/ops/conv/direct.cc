#include "kernels/ops/conv/direct.h"

#include "kernels/ops/conv/panels.h"
#include "kernels/ops/loops/output_plane.h"

namespace cuboid {
namespace {

double VoxelCost(const Panels& panels, const ConvProblem& problem) {
  constexpr double kStoreCost = 6;
  constexpr double kUnfoldCost = 8;
  const int64_t stored = CeilDiv(panels.vectors() / problem.groups, panels.fold()) * problem.groups;
  return problem.TapsPerOutput() * panels.TapCost() +
         (kStoreCost + (panels.fold() > 1 ? kUnfoldCost : 0)) * static_cast<double>(stored);
}

class DirectConv : public StencilOperator {
 public:
  DirectConv(const Machine& machine, const ConvProblem& problem, const Panels& panels)
      : StencilOperator(machine, problem.geometry, problem.Output(), panels.parts(),
                        VoxelCost(panels, problem) / static_cast<double>(panels.parts())),
        inputs_(problem.inputs),
        whole_lines_(problem.outputs % (kCacheLine / sizeof(float)) == 0),
        panels_(panels),
        kernels_(KernelsFor<DirectKernels>(machine.isa)) {}

  std::string algorithm() const override { return "direct"; }

  double fetches_per_voxel() const override {
    const int64_t fetches = inputs_ / panels_.fold() * panels_.count();
    return static_cast<double>(fetches) / kMaxTileVoxels;
  }

  std::optional<Packing> packing() const override { return panels_.packing(); }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    panels_.Pack(team, reinterpret_cast<const float*>(weights), reinterpret_cast<float*>(packed));
  }

 private:
  void RunRegion(const RunArguments& arguments, const StencilBlock& block,
                 const StencilRegion& region, int64_t input_offset) const override {
    const float* input = arguments.inputs[0].at<const float>(0) + input_offset;
    const auto* weights = reinterpret_cast<const float*>(arguments.packed_weights);
    OutputPlane plane = OutputPlaneOf(arguments, output().shape, block.plane);
    plane.streaming = plane.streaming && whole_lines_;
    const auto convolve = panels_.fold() == 4   ? kernels_.convolve_folded_4
                          : panels_.fold() == 2 ? kernels_.convolve_folded_2
                                                : kernels_.convolve;
    const Range panels = panels_.PanelsOf(block.part);
    for (int64_t panel = panels.begin; panel < panels.end;) {
      const PanelRun run = panels_.RunFrom({panel, panels.end}, weights);
      convolve(region, input + panels_.GroupOf(panel) * inputs_, inputs_, run, plane);
      panel += run.count;
    }
  }

  int64_t inputs_;
  bool whole_lines_;
  Panels panels_;
  const DirectKernels& kernels_;
};

}  // namespace

double DirectCost(const Machine& machine, const ConvProblem& problem) {
  return VoxelCost(Panels(machine, problem, Panels::Use::kOnePlane), problem) *
         problem.OutputVoxels();
}

std::shared_ptr<const StencilOperator> PlanDirect(const Machine& machine,
                                                  const ConvProblem& problem) {
  return std::make_shared<DirectConv>(machine, problem,
                                      Panels(machine, problem, Panels::Use::kOnePlane));
}

}  // namespace cuboid
