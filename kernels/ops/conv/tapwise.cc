#include "kernels/ops/conv/tapwise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/ops/conv/panels.h"
#include "kernels/ops/loops/output_plane.h"
#include "kernels/simd/stencil.h"

namespace cuboid {
namespace {

constexpr int64_t kSummedVoxels = 256;
// The output channels of a task, whose panels all find a tap's inputs in the cache.
constexpr int64_t kTaskChannels = 64;

int64_t InputOf(const StencilAxis& axis, int64_t output, int64_t tap) {
  const int64_t input = output * axis.stride + tap * axis.dilation - axis.pad_before;
  return input >= 0 && input < axis.input ? input : -1;
}

// Over all outputs of the axis, the taps that are not on padding.
double TapsInside(const StencilAxis& axis) {
  double taps = 0;
  for (int64_t tap = 0; tap < axis.taps; ++tap) {
    const int64_t offset = tap * axis.dilation - axis.pad_before;
    const int64_t first = CeilDiv(std::max<int64_t>(-offset, 0), axis.stride);
    const int64_t end = CeilDiv(std::max<int64_t>(axis.input - offset, 0), axis.stride);
    taps += static_cast<double>(std::max<int64_t>(std::min(end, axis.output) - first, 0));
  }
  return taps;
}

double CostWith(const Panels& panels, const ConvProblem& problem) {
  constexpr double kMemoryBytesPerCycle = 4;
  auto multiplying = static_cast<double>(panels.products_per_tap());
  for (const StencilAxis& axis : problem.geometry.axes) multiplying *= TapsInside(axis);
  const double loading = static_cast<double>(panels.packing().bytes) / kMemoryBytesPerCycle *
                         std::ceil(problem.OutputVoxels() / kSummedVoxels);
  return std::hypot(multiplying, loading);
}

class TapwiseConv final : public Operator {
 public:
  TapwiseConv(const Machine& machine, const ConvProblem& problem)
      : Operator(problem.Output()),
        problem_(problem),
        panels_(machine, problem, Panels::Use::kOnePlane),
        kernels_(KernelsFor<DirectKernels>(machine.isa)),
        pointwise_(KernelsFor<PointwiseKernels>(machine.isa)),
        task_panels_(std::max<int64_t>(kTaskChannels / PanelFloats(), 1)),
        slices_(
            CeilDiv(problem.inputs, std::max<int64_t>(machine.l2_bytes / 8 / kSummedVoxels, 1))),
        plane_voxels_(VoxelsPerPlane(output().shape)),
        plane_cost_(CostWith(panels_, problem) / static_cast<double>(output().shape[1])) {}

  std::string algorithm() const override { return "direct by taps"; }

  bool TakesVoxelStrides() const override { return true; }

  // Every slab reads the whole filter, so it should have the voxels to be worth that.
  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    const int64_t end = SlabEndWithinStep(begin, wanted, plane_cost_);
    return std::min(std::max(end, begin + CeilDiv(kSummedVoxels, plane_voxels_)),
                    PlaneCount(output().shape));
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    return input == 0 ? std::optional(problem_.geometry.InputPlanes(planes)) : std::nullopt;
  }

  int64_t Portions(Range planes) const override {
    return PortionsFor(plane_cost_ * static_cast<double>(planes.size()));
  }

  double cost() const override { return plane_cost_ * static_cast<double>(output().shape[1]); }

  int64_t ScratchBytes(int threads) const override {
    return threads * RoundUp(task_panels_ * kSummedVoxels * PanelFloats() * 4, kCacheLine);
  }

  std::optional<Packing> packing() const override { return panels_.packing(); }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    panels_.Pack(team, reinterpret_cast<const float*>(weights), reinterpret_cast<float*>(packed));
  }

  void Run(const RunArguments& arguments) const override {
    const int64_t first = arguments.planes.begin * plane_voxels_;
    const int64_t voxels = arguments.planes.size() * plane_voxels_;
    const int64_t blocks = CeilDiv(voxels, kSummedVoxels);
    const int64_t groups = CeilDiv(panels_.count(), task_panels_);
    ParallelForPortion(arguments, groups * blocks, [&](int64_t task, int thread) {
      const Range part = EvenPart(voxels, blocks, task / groups);
      const Range block = {first + part.begin, first + part.end};
      const Range panels = EvenPart(panels_.count(), groups, task % groups);
      auto* sums = reinterpret_cast<float*>(arguments.scratch + thread * ScratchBytes(1));
      Sum(arguments, block, panels, sums);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        Finish(arguments, block, panel, SumsOf(sums, panel - panels.begin));
      }
      FinishStores(arguments);
    });
  }

 private:
  // The voxels of a block whose tap lies inside the input.
  struct Readers {
    std::array<const float*, kSummedVoxels> inputs;
    std::array<int64_t, kSummedVoxels> voxels;
    int64_t count = 0;
  };

  // Voxels are numbered through all planes.
  void FindReaders(const Planes& input, Range block, int64_t tap, Readers& readers) const {
    const auto& [depth, height, width] = problem_.geometry.axes;
    const Axes3 taps = {tap / width.taps / height.taps, tap / width.taps % height.taps,
                        tap % width.taps};
    readers.count = 0;
    for (int64_t row = block.begin / width.output; row * width.output < block.end; ++row) {
      const int64_t plane = row / height.output;
      const int64_t z = InputOf(depth, plane % depth.output, taps[0]);
      const int64_t y = InputOf(height, row % height.output, taps[1]);
      if (z < 0 || y < 0) continue;
      const Voxels<const float> line =
          VoxelsOf(input, plane / depth.output * depth.input + z, y * width.input);
      const int64_t start = row * width.output;
      for (int64_t voxel = std::max(start, block.begin);
           voxel < std::min(start + width.output, block.end); ++voxel) {
        const int64_t x = InputOf(width, voxel - start, taps[2]);
        if (x < 0) continue;
        readers.inputs[readers.count] = line.data + x * line.stride;
        readers.voxels[readers.count++] = voxel - block.begin;
      }
    }
  }

  int64_t PanelFloats() const { return WidthOf(0); }
  int64_t WidthOf(int64_t panel) const {
    return RoundUp(panels_.ChannelsOf(panel).size(), kernels_.lanes);
  }
  Voxels<float> SumsOf(float* sums, int64_t index) const {
    return {sums + index * kSummedVoxels * PanelFloats(), PanelFloats()};
  }

  // Steps count through the taps, and within each through the slices.
  PrefetchQueue::Span WeightsOf(const RunArguments& arguments, int64_t panel, int64_t step) const {
    const Range inputs = EvenPart(problem_.inputs, slices_, step % slices_);
    const float* tap = reinterpret_cast<const float*>(arguments.packed_weights) +
                       panels_.OffsetOf(panel) + step / slices_ * problem_.inputs * WidthOf(panel);
    return {tap + inputs.begin * WidthOf(panel), tap + inputs.end * WidthOf(panel)};
  }

  void Sum(const RunArguments& arguments, Range block, Range panels, float* sums) const {
    std::fill_n(sums, panels.size() * kSummedVoxels * PanelFloats(), 0.0F);
    const int64_t steps = problem_.geometry.taps() * slices_;
    Readers readers;
    PrefetchQueue queue;
    for (int64_t step = 0; step < steps; ++step) {
      if (step % slices_ == 0) FindReaders(arguments.inputs[0], block, step / slices_, readers);
      const int64_t length = EvenPart(problem_.inputs, slices_, step % slices_).size();
      queue.Clear();
      for (int64_t panel = panels.begin; step + 1 < steps && panel < panels.end; ++panel) {
        const auto [begin, end] = WeightsOf(arguments, panel, step + 1);
        queue.Add(begin, end);
      }
      queue.SpreadOver(panels.size() * length * (readers.count / kMaxTileVoxels));
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const Voxels<float> own = SumsOf(sums, panel - panels.begin);
        kernels_.multiply({readers.inputs.data(), readers.voxels.data(), readers.count, length},
                          WeightsOf(arguments, panel, step).begin, {0, WidthOf(panel)},
                          {.output = own, .residual = {own.data, own.stride}}, queue);
      }
      for (int64_t i = 0; i < readers.count; ++i) readers.inputs[i] += length;
    }
  }

  void Finish(const RunArguments& arguments, Range block, int64_t panel, Voxels<float> sums) const {
    const Range channels = panels_.ChannelsOf(panel);
    for (int64_t voxel = block.begin; voxel < block.end;) {
      const int64_t first = voxel % plane_voxels_;
      const int64_t count = std::min(plane_voxels_ - first, block.end - voxel);
      pointwise_.finish(OutputPlaneOf(arguments, output().shape, voxel / plane_voxels_),
                        {.values = {sums.data + (voxel - block.begin) * sums.stride, sums.stride},
                         .count = count,
                         .first_voxel = first,
                         .first_channel = channels.begin,
                         .channels = channels.size()});
      voxel += count;
    }
  }

  ConvProblem problem_;
  Panels panels_;
  const DirectKernels& kernels_;
  const PointwiseKernels& pointwise_;
  int64_t task_panels_;
  // A tap's input channels go in slices that fit the cache.
  int64_t slices_;
  int64_t plane_voxels_;
  double plane_cost_;
};

}  // namespace

std::optional<double> TapwiseCost(const Machine& machine, const ConvProblem& problem) {
  // With fewer, a tap's products would not repay loading and storing their sums.
  constexpr int64_t kLeastInputs = 128;
  if (problem.groups > 1 || problem.geometry.axes[0].transposed || problem.inputs < kLeastInputs ||
      problem.OutputVoxels() == 0) {
    return std::nullopt;
  }
  // A matrix product with this many rows runs at the multiply-add peak in the plain algorithm.
  constexpr double kManyRows = 128;
  if (problem.geometry.taps() == 1 && problem.OutputVoxels() >= kManyRows) return std::nullopt;
  const Panels panels(machine, problem, Panels::Use::kOnePlane);
  if (panels.fold() > 1 || panels.packing().bytes <= machine.l2_bytes) return std::nullopt;
  return CostWith(panels, problem);
}

OperatorPtr PlanTapwise(const Machine& machine, const ConvProblem& problem) {
  return std::make_shared<TapwiseConv>(machine, problem);
}

}  // namespace cuboid
