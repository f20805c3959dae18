#include "kernels/ops/conv/direct.h"

#include <algorithm>

#include "kernels/base/text.h"
#include "kernels/ops/output_plane.h"

namespace cuboid {
namespace {

// A panel is the output channels that one register tile holds, with their weights.
struct Panels {
  int64_t lanes;
  int64_t vectors;  // Of one group.
  int64_t per_group;
  int64_t count;
  int64_t per_task;
  int64_t vector_floats;  // Of weights.

  Panels(const Machine& machine, const ConvProblem& problem) {
    const WindowKernels& kernels = KernelsFor<WindowKernels>(machine.isa);
    lanes = kernels.lanes;
    vectors = CeilDiv(problem.outputs, lanes);
    per_group = CeilDiv(vectors, kernels.panel_vectors);
    count = per_group * problem.groups;
    vector_floats = CheckedMul(problem.geometry.taps() * problem.inputs, lanes);
    const int64_t panel_bytes = vector_floats * CeilDiv(vectors, per_group) * 4;
    per_task = std::clamp<int64_t>(machine.l2_bytes / 2 / panel_bytes, 1, count);
  }

  // Within its group. Panels are as wide as they can be, so that they start on cache lines.
  Range VectorsOf(int64_t panel) const {
    const int64_t width = CeilDiv(vectors, per_group);
    const int64_t first = panel % per_group * width;
    return {first, std::min(first + width, vectors)};
  }
  int64_t OffsetOf(int64_t panel) const {
    return (panel / per_group * vectors + VectorsOf(panel).begin) * vector_floats;
  }
};

double VoxelCost(const Panels& panels, const ConvProblem& problem) {
  constexpr double kStoreCost = 6;
  const double products = problem.TapsPerOutput() * static_cast<double>(problem.inputs);
  return (products + kStoreCost) * static_cast<double>(panels.vectors * problem.groups);
}

class DirectConv : public WindowOperator {
 public:
  DirectConv(const Machine& machine, const ConvProblem& problem, const Panels& panels)
      : WindowOperator(problem.geometry, problem.Output(), CeilDiv(panels.count, panels.per_task),
                       VoxelCost(panels, problem) * static_cast<double>(panels.per_task) /
                           static_cast<double>(panels.count)),
        problem_(problem),
        panels_(panels),
        kernels_(KernelsFor<WindowKernels>(machine.isa)) {}

  bool TakesEpilogue() const override { return true; }

  std::optional<Packing> packing() const override {
    return Packing{1, CheckedMul(panels_.vector_floats * 4, panels_.vectors * problem_.groups),
                   problem_.PackingKey(StrCat("direct ", panels_.lanes, " ", panels_.per_group))};
  }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    const ConvProblem& p = problem_;
    const int64_t taps = geometry().taps();
    ParallelFor(team, panels_.count * taps, [&](int64_t task, int) {
      const int64_t panel = task / taps;
      const Range channels = ChannelsInGroup(panel);
      const int64_t width = RoundUp(channels.size(), panels_.lanes);
      const float* from = reinterpret_cast<const float*>(weights) + p.TapOffset(task % taps) +
                          panel / panels_.per_group * p.group_stride +
                          channels.begin * p.output_stride;
      float* to = reinterpret_cast<float*>(packed) + panels_.OffsetOf(panel) +
                  task % taps * p.inputs * width;
      for (int64_t i = 0; i < p.inputs; ++i) {
        for (int64_t o = 0; o < width; ++o) {
          *to++ = o < channels.size() ? from[i * p.input_stride + o * p.output_stride] : 0;
        }
      }
    });
  }

 private:
  Range ChannelsInGroup(int64_t panel) const {
    const Range vectors = panels_.VectorsOf(panel);
    return {vectors.begin * panels_.lanes, std::min(vectors.end * panels_.lanes, problem_.outputs)};
  }

  void RunRegion(const RunArguments& arguments, const WindowBlock& block,
                 const WindowRegion& region, int64_t input_offset) const override {
    const float* input = arguments.inputs[0].at<const float>(0) + input_offset;
    const auto* weights = reinterpret_cast<const float*>(arguments.packed_weights);
    OutputPlane plane = OutputPlaneOf(arguments, output().shape, block.plane);
    plane.streaming = plane.streaming && problem_.outputs % (kCacheLine / sizeof(float)) == 0;
    const int64_t first = block.part * panels_.per_task;
    for (int64_t panel = first; panel < std::min(first + panels_.per_task, panels_.count);
         ++panel) {
      const int64_t group = panel / panels_.per_group;
      const Range channels = ChannelsInGroup(panel);
      const int64_t base = group * problem_.outputs;
      kernels_.convolve(region, input + group * problem_.inputs, problem_.inputs,
                        weights + panels_.OffsetOf(panel),
                        {base + channels.begin, base + channels.end}, plane);
    }
  }

  ConvProblem problem_;
  Panels panels_;
  const WindowKernels& kernels_;
};

}  // namespace

double DirectCost(const Machine& machine, const ConvProblem& problem) {
  return VoxelCost(Panels(machine, problem), problem) * problem.OutputVoxels();
}

std::shared_ptr<const WindowOperator> PlanDirect(const Machine& machine,
                                                 const ConvProblem& problem) {
  return std::make_shared<DirectConv>(machine, problem, Panels(machine, problem));
}

}  // namespace cuboid
