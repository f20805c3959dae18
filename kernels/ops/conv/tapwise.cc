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
// A slice is the weights of one panel and one tap, for at most so many inputs.
constexpr int64_t kSliceInputs = 512;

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
    return threads *
           RoundUp(kSummedVoxels * kernels_.panel_vectors * kernels_.lanes * 4, kCacheLine);
  }

  std::optional<Packing> packing() const override { return panels_.packing(); }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    panels_.Pack(team, reinterpret_cast<const float*>(weights), reinterpret_cast<float*>(packed));
  }

  void Run(const RunArguments& arguments) const override {
    const int64_t first = arguments.planes.begin * plane_voxels_;
    const int64_t voxels = arguments.planes.size() * plane_voxels_;
    const int64_t blocks = CeilDiv(voxels, kSummedVoxels);
    ParallelForPortion(arguments, panels_.count() * blocks, [&](int64_t task, int thread) {
      const Range block = EvenPart(voxels, blocks, task / panels_.count());
      RunPanel(arguments, {first + block.begin, first + block.end}, task % panels_.count(),
               reinterpret_cast<float*>(arguments.scratch + thread * ScratchBytes(1)));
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

  void RunPanel(const RunArguments& arguments, Range block, int64_t panel, float* sums) const {
    const Range channels = panels_.ChannelsOf(panel);
    const int64_t width = RoundUp(channels.size(), kernels_.lanes);
    std::fill_n(sums, block.size() * width, 0.0F);
    const OutputPlane adding = {.output = {sums, width}, .residual = {sums, width}};
    const auto* filter = reinterpret_cast<const float*>(arguments.packed_weights);
    const float* const filter_end = filter + panels_.OffsetOf(panels_.count());
    const float* weights = filter + panels_.OffsetOf(panel);
    const int64_t slices = CeilDiv(problem_.inputs, kSliceInputs);
    Readers readers;
    PrefetchQueue queue;
    for (int64_t tap = 0; tap < problem_.geometry.taps(); ++tap) {
      FindReaders(arguments.inputs[0], block, tap, readers);
      for (int64_t slice = 0; slice < slices; ++slice) {
        const int64_t length = EvenPart(problem_.inputs, slices, slice).size();
        const float* next = weights + length * width;
        queue.Clear();
        queue.Add(next, next + std::min(length * width, filter_end - next));
        queue.SpreadOver(length * (readers.count / kMaxTileVoxels));
        kernels_.multiply({readers.inputs.data(), readers.voxels.data(), readers.count, length},
                          weights, {0, width}, adding, queue);
        for (int64_t i = 0; i < readers.count; ++i) readers.inputs[i] += length;
        weights = next;
      }
    }
    for (int64_t voxel = block.begin; voxel < block.end;) {
      const int64_t first = voxel % plane_voxels_;
      const int64_t count = std::min(plane_voxels_ - first, block.end - voxel);
      pointwise_.finish(OutputPlaneOf(arguments, output().shape, voxel / plane_voxels_),
                        {.values = {sums + (voxel - block.begin) * width, width},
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
  const Panels panels(machine, problem, Panels::Use::kOnePlane);
  if (panels.fold() > 1 || panels.packing().bytes <= machine.l2_bytes) return std::nullopt;
  return CostWith(panels, problem);
}

OperatorPtr PlanTapwise(const Machine& machine, const ConvProblem& problem) {
  return std::make_shared<TapwiseConv>(machine, problem);
}

}  // namespace cuboid
