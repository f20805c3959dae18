#include "kernels/ops/conv/int16_direct.h"

#include <algorithm>
#include <functional>

#include "kernels/ops/conv/int16_filter.h"
#include "kernels/ops/conv/spare_direct.h"
#include "kernels/ops/loops/output_plane.h"

namespace cuboid {
namespace {

// A row's terms share its bits, so the error grows with the root of their number.
constexpr int64_t kMostTerms = 16384;

// A part's weights stay in the cache, and its inputs are rounded again.
int64_t PartOutputs(const Machine& machine, const ConvProblem& problem) {
  const int64_t panel = int64_t{2} * KernelsFor<Int16Kernels>(machine.isa).lanes;
  const int64_t panel_bytes = problem.geometry.taps() * problem.inputs * panel * 2;
  const int64_t panels = CeilDiv(problem.outputs, panel);
  const int64_t parts = CeilDiv(panels, std::max<int64_t>(machine.l2_bytes / 2 / panel_bytes, 1));
  return CeilDiv(panels, parts) * panel;
}

double VoxelCost(const Machine& machine, const ConvProblem& problem) {
  // Fitted to measurements, in the time of one vector multiply-add.
  constexpr double kRoundingCost = 6;
  constexpr double kRowCost = 18;
  constexpr double kStoreCost = 8;
  const int64_t lanes = KernelsFor<Int16Kernels>(machine.isa).lanes;
  const double inputs =
      problem.TapsPerOutput() * static_cast<double>(CeilDiv(problem.inputs, lanes));
  const auto outputs = static_cast<double>(CeilDiv(problem.outputs, lanes));
  const auto parts = static_cast<double>(CeilDiv(problem.outputs, PartOutputs(machine, problem)));
  return parts * (inputs * kRoundingCost + kRowCost) +
         outputs * (inputs * static_cast<double>(lanes) * Int16ProductCost(machine) + kStoreCost);
}

class Int16Direct : public StencilOperator {
 public:
  Int16Direct(const Machine& machine, const ConvProblem& problem, int64_t parts)
      : StencilOperator(machine, problem.geometry, problem.Output(), parts,
                        VoxelCost(machine, problem) / static_cast<double>(parts)),
        problem_(problem),
        kernels_(KernelsFor<Int16Kernels>(machine.isa)),
        filter_(problem, kernels_.lanes, 1, problem.geometry.taps()),
        spare_(machine, problem, filter_.bytes()),
        part_outputs_(PartOutputs(machine, problem)),
        tap_bytes_(StencilOperator::ScratchBytes(1)) {}

  std::string algorithm() const override { return "direct INT16"; }

  OperatorPtr Leaner(Saving /*saving*/) const override { return spare_.op(); }

  // Each thread has its taps, the spare's taps, and rounded rows.
  int64_t ScratchBytes(int threads) const override {
    const int64_t vectors = geometry().taps() * CeilDiv(problem_.inputs, kernels_.lanes);
    return threads * (2 * tap_bytes_ + kernels_.RowBytes(vectors));
  }

  std::optional<Packing> packing() const override { return spare_.PackingAfter("int16"); }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    const auto* filter = reinterpret_cast<const float*>(weights);
    const auto read = [&](int64_t tap, int64_t input, int64_t first, std::span<WeightBatch> to) {
      to[0] = ReadBatch(problem_, filter + problem_.TapOffset(tap), input, first);
    };
    filter_.Pack(team, filter, read, packed);
    spare_.Reset(packed);
  }

 private:
  void RunRegion(const RunArguments& arguments, const StencilBlock& block,
                 const StencilRegion& region, int64_t input_offset) const override {
    // Every part leaves out the same voxels, and the first computes them whole.
    const auto leave_out = [&](int64_t voxel) {
      if (block.part > 0) return;
      const int64_t y = voxel / geometry().axes[2].output;
      const int64_t x = voxel % geometry().axes[2].output;
      spare_.Run(arguments, {block.plane, {y, y + 1}, {x, x + 1}, 0, block.scratch + tap_bytes_});
    };
    const int64_t first = block.part * part_outputs_;
    kernels_.convolve(region, arguments.inputs[0].at<const float>(0) + input_offset,
                      filter_.Matrix(arguments.packed_weights),
                      {first, std::min(first + part_outputs_, problem_.outputs)},
                      OutputPlaneOf(arguments, output().shape, block.plane),
                      block.scratch + 2 * tap_bytes_, std::cref(leave_out));
  }

  ConvProblem problem_;
  const Int16Kernels& kernels_;
  Int16Filter filter_;
  SpareDirect spare_;
  int64_t part_outputs_;
  int64_t tap_bytes_;
};

}  // namespace

std::optional<double> Int16DirectCost(const Machine& machine, const ConvProblem& problem) {
  if (!AllowsInt16(machine, problem) || problem.geometry.taps() * problem.inputs > kMostTerms) {
    return std::nullopt;
  }
  return VoxelCost(machine, problem) * problem.OutputVoxels();
}

OperatorPtr PlanInt16Direct(const Machine& machine, const ConvProblem& problem) {
  return std::make_shared<Int16Direct>(machine, problem,
                                       CeilDiv(problem.outputs, PartOutputs(machine, problem)));
}

}  // namespace cuboid
