#include "kernels/ops/conv/depth_winograd.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/base/text.h"
#include "kernels/ops/conv/direct.h"
#include "kernels/ops/conv/interpolation.h"
#include "kernels/ops/conv/panels.h"
#include "kernels/ops/loops/output_plane.h"

namespace cuboid {
namespace {

int64_t DepthPoints(const ConvProblem& problem) {
  const StencilAxis& depth = problem.geometry.axes[0];
  return (kDepthOutputs - 1) * depth.stride + depth.taps;
}

std::vector<Mixture> MixturesOf(const Eigen::MatrixXd& matrix) {
  // Some zeros are sums that cancel.
  constexpr double kRoundingError = 1e-12;
  std::vector<Mixture> mixtures(matrix.rows());
  for (int row = 0; row < matrix.rows(); ++row) {
    for (int column = 0; column < matrix.cols(); ++column) {
      if (std::abs(matrix(row, column)) < kRoundingError) continue;
      mixtures[row].push_back({column, static_cast<float>(matrix(row, column))});
    }
  }
  return mixtures;
}

// The output rows whose points are made together, and then read from the cache.
int64_t BandRows(const Machine& machine, const ConvProblem& problem) {
  constexpr int64_t kMostRows = 32;
  const auto& [depth, height, width] = problem.geometry.axes;
  const int64_t row_bytes = CheckedMul(DepthPoints(problem) * 4, width.input * problem.inputs);
  const int64_t input_rows = machine.l2_bytes / 2 / std::max<int64_t>(row_bytes, 1);
  // Neighbouring bands each transform the rows that they share, so they must not be too thin.
  const int64_t least = std::min(height.taps, kMostRows);
  return std::clamp((input_rows - height.span()) / height.stride + 1, least, kMostRows);
}

// The transformed filter, as a dense DHWIO filter with a tap for each point.
ConvProblem Transformed(ConvProblem problem) {
  problem.geometry.axes[0].taps = DepthPoints(problem);
  problem.output_stride = 1;
  problem.input_stride = problem.outputs;
  problem.tap_strides[2] = problem.inputs * problem.outputs;
  problem.tap_strides[1] = problem.tap_strides[2] * problem.geometry.axes[2].taps;
  problem.tap_strides[0] = problem.tap_strides[1] * problem.geometry.axes[1].taps;
  return problem;
}

std::vector<float> TransformTaps(const ConvProblem& problem, const Eigen::MatrixXd& from_taps,
                                 const float* filter) {
  const int64_t channels = problem.inputs * problem.outputs;
  const int64_t per_point = problem.geometry.taps() / from_taps.cols() * channels;
  std::vector<float> points(from_taps.rows() * per_point);
  for (int64_t i = 0; i < per_point; ++i) {
    const float* from = filter + problem.TapOffset(i / channels) +
                        i % channels / problem.outputs * problem.input_stride +
                        i % problem.outputs * problem.output_stride;
    for (int64_t p = 0; p < from_taps.rows(); ++p) {
      double sum = 0;
      for (int64_t k = 0; k < from_taps.cols(); ++k) {
        sum += from_taps(p, k) * from[k * problem.tap_strides[0]];
      }
      points[p * per_point + i] = static_cast<float>(sum);
    }
  }
  return points;
}

// The stencils within a plane. A tile's points stand in for one plane, numbered as its first
// output.
StencilGeometry InPlane(StencilGeometry geometry) {
  geometry.axes[0] = {.input = geometry.axes[0].output, .output = geometry.axes[0].output};
  return geometry;
}

double ColumnCost(const Panels& panels, const ConvProblem& problem) {
  constexpr double kMixingCost = 6.7;
  const auto& [depth, height, width] = problem.geometry.axes;
  return static_cast<double>(DepthPoints(problem)) *
         (static_cast<double>(height.taps * width.taps) * panels.TapCost() +
          kMixingCost * static_cast<double>(panels.vectors()));
}

class DepthWinograd : public StencilOperator {
 public:
  DepthWinograd(const Machine& machine, const ConvProblem& problem, const Panels& panels)
      : StencilOperator(machine, InPlane(problem.geometry), problem.Output(), panels.parts(),
                        ColumnCost(panels, problem) / static_cast<double>(panels.parts())),
        problem_(problem),
        panels_(panels),
        direct_(PlanDirect(machine, problem)),
        kernels_(KernelsFor<DepthTileKernels>(machine.isa)),
        pointwise_(KernelsFor<PointwiseKernels>(machine.isa)),
        interpolation_(Interpolate(kDepthOutputs, problem.geometry.axes[0].taps,
                                   problem.geometry.axes[0].stride)),
        to_points_(MixturesOf(interpolation_.from_inputs)),
        to_planes_(MixturesOf(interpolation_.to_outputs)),
        band_rows_(BandRows(machine, problem)),
        // An odd number of cache lines apart, the points do not compete for the cache's sets.
        point_floats_(RoundUp(CheckedMul(std::min(InputRows({0, band_rows_}).size(),
                                                  problem.geometry.axes[1].input),
                                         problem.geometry.axes[2].input * problem.inputs),
                              32) +
                      16),
        direct_offset_(panels.packing().bytes) {}

  std::string algorithm() const override { return "depth Winograd"; }

  double cost() const override { return StencilOperator::cost() / kDepthOutputs; }
  OperatorPtr Leaner(Saving /*saving*/) const override { return direct_; }

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    return SlabEndOnGranule(begin, StencilOperator::SlabEnd(begin, wanted), kDepthOutputs);
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    return direct_->InputPlanes(input, planes);
  }

  int64_t ScratchBytes(int threads) const override {
    return threads * (direct_->ScratchBytes(1) + DepthPoints(problem_) * point_floats_ * 4);
  }

  // The untransformed filter follows, for the blocks that must be computed directly.
  std::optional<Packing> packing() const override {
    const Packing direct = direct_->packing().value_or(Packing{});
    return Packing{
        1, direct_offset_ + direct.bytes,
        StrCat("depth ", problem_.geometry.axes[0].stride, panels_.packing().key, direct.key)};
  }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    const std::vector<float> points =
        TransformTaps(problem_, interpolation_.from_taps, reinterpret_cast<const float*>(weights));
    panels_.Pack(team, points.data(), reinterpret_cast<float*>(packed));
    direct_->Pack(team, weights, packed + direct_offset_);
  }

  std::optional<TallyLayout> tally_layout() const override {
    const BlockGrid grid = GridFor(problem_.inputs);
    return TallyLayout{grid.rows * grid.columns, kDepthOutputs};
  }

  void Run(const RunArguments& arguments) const override {
    RunBlocks(arguments, GridFor(problem_.inputs));
  }

  // The block of a tile's first plane does them all, a band of rows at a time.
  void RunBlock(const RunArguments& arguments, const StencilBlock& block) const override {
    if (block.plane % problem_.geometry.axes[0].output % kDepthOutputs != 0) return;
    std::byte* points = block.scratch + direct_->ScratchBytes(1);
    const std::array inputs = {Planes{points, 1, 0, problem_.inputs}, arguments.inputs[0]};
    RunArguments transformed = arguments;
    transformed.inputs = inputs;
    if (arguments.tallies) {
      ClearedMoments(*arguments.tallies, block.plane, block.index, problem_.outputs);
    }
    const int64_t bands = CeilDiv(block.rows.size(), band_rows_);
    for (int64_t index = 0; index < bands; ++index) {
      const Range part = EvenPart(block.rows.size(), bands, index);
      StencilBlock band = block;
      band.rows = {block.rows.begin + part.begin, block.rows.begin + part.end};
      band.first_input_row = std::max<int64_t>(InputRows(band.rows).begin, 0);
      TransformInput(arguments.inputs[0], band, reinterpret_cast<float*>(points));
      StencilOperator::RunBlock(transformed, band);
    }
    if (arguments.tallies && std::isnan(*TallyOf(arguments, block).sums)) Retally(arguments, block);
  }

 private:
  Moments TallyOf(const RunArguments& arguments, const StencilBlock& block) const {
    if (!arguments.tallies) return {};
    return MomentsOf(*arguments.tallies, block.plane, block.index, problem_.outputs);
  }

  // From the stored results, since some were computed directly.
  void Retally(const RunArguments& arguments, const StencilBlock& block) const {
    const Moments tally =
        ClearedMoments(arguments.tallies.value(), block.plane, block.index, problem_.outputs);
    for (int64_t d = 0; d < PlanesOfTile(block.plane); ++d) {
      for (int64_t y = block.rows.begin; y < block.rows.end; ++y) {
        const int64_t first = y * output().shape[3] + block.columns.begin;
        pointwise_.add_moments(VoxelsOf(arguments.output, block.plane + d, first),
                               block.columns.size(), problem_.outputs, tally);
      }
    }
  }

  int64_t PlanesOfTile(int64_t plane) const {
    const int64_t depth = problem_.geometry.axes[0].output;
    return std::min(kDepthOutputs, depth - plane % depth);
  }

  Range InputRows(Range rows) const { return problem_.geometry.axes[1].Reach(rows); }

  void TransformInput(const Planes& input, const StencilBlock& band, float* points) const {
    const auto& [depth, height, width] = problem_.geometry.axes;
    const Range reach = width.Reach(band.columns);
    const Range columns = {std::max<int64_t>(reach.begin, 0), std::min(reach.end, width.input)};
    const int64_t end = columns.empty() ? 0 : std::min(InputRows(band.rows).end, height.input);
    DepthInputs planes = {};
    const int64_t first_output = band.plane % depth.output;
    const Range needed = depth.Reach({first_output, first_output + PlanesOfTile(band.plane)});
    for (int64_t z = std::max<int64_t>(needed.begin, 0); z < std::min(needed.end, depth.input);
         ++z) {
      planes[z - needed.begin] = input.at<const float>(band.plane / depth.output * depth.input + z);
    }
    for (int64_t y = band.first_input_row; y < end; ++y) {
      const int64_t first = y * width.input + columns.begin;
      kernels_.transform_input(
          to_points_, planes, input.voxel_stride, {first, first + columns.size()}, problem_.inputs,
          points + (first - band.first_input_row * width.input) * problem_.inputs, point_floats_);
    }
  }

  void RunRegion(const RunArguments& arguments, const StencilBlock& block,
                 const StencilRegion& region, int64_t input_offset) const override {
    std::array<OutputPlane, kDepthOutputs> planes;
    const DepthTile tile = {to_planes_.data(),         point_floats_,
                            geometry().taps(),         planes.data(),
                            PlanesOfTile(block.plane), TallyOf(arguments, block)};
    for (int64_t d = 0; d < tile.plane_count; ++d) {
      planes[d] = OutputPlaneOf(arguments, output().shape, block.plane + d);
    }
    const auto* weights = reinterpret_cast<const float*>(arguments.packed_weights);
    const Range panels = panels_.PanelsOf(block.part);
    for (int64_t panel = panels.begin; panel < panels.end;) {
      const PanelRun run = panels_.RunFrom({panel, panels.end}, weights);
      panel += run.count;
      if (!kernels_.convolve(region, arguments.inputs[0].at<const float>(0) + input_offset,
                             problem_.inputs, run, tile)) {
        // This tells RunBlock to make the tally again.
        if (tile.moments.sums) *tile.moments.sums = std::numeric_limits<double>::quiet_NaN();
        return ComputeDirectly(arguments, block);
      }
    }
  }

  // The transforms spread a NaN or an Inf along the depth; it belongs only in its own stencils.
  void ComputeDirectly(RunArguments arguments, StencilBlock block) const {
    arguments.inputs = arguments.inputs.subspan(1);
    arguments.packed_weights += direct_offset_;
    block.first_input_row = 0;
    for (const int64_t end = block.plane + PlanesOfTile(block.plane); block.plane < end;
         ++block.plane) {
      direct_->RunAllParts(arguments, block);
    }
  }

  ConvProblem problem_;
  Panels panels_;
  std::shared_ptr<const StencilOperator> direct_;
  const DepthTileKernels& kernels_;
  const PointwiseKernels& pointwise_;
  Interpolation interpolation_;
  std::vector<Mixture> to_points_;
  std::vector<Mixture> to_planes_;
  int64_t band_rows_;
  int64_t point_floats_;
  int64_t direct_offset_;
};

}  // namespace

std::optional<double> DepthWinogradCost(const Machine& machine, const ConvProblem& problem) {
  const auto& [depth, height, width] = problem.geometry.axes;
  // Longer filters would need more points than FP32 can tell apart.
  constexpr int64_t kMostTapsPerStride = 5;
  if (problem.groups > 1 || depth.transposed || depth.dilation > 1 || depth.stride > 2 ||
      depth.taps < 3 || depth.taps > kMostTapsPerStride * depth.stride) {
    return std::nullopt;
  }
  // With fewer, the passes through memory cost more than the products that they save.
  constexpr int64_t kLeastProductsPerPoint = 8;
  if (height.taps * width.taps * problem.inputs < kLeastProductsPerPoint) return std::nullopt;
  const Panels panels(machine, Transformed(problem), Panels::Use::kDepthTile);
  // With several parts, one thread's direct recomputation would meet another's results.
  if (panels.parts() > 1) return std::nullopt;
  constexpr double kInputMixingCost = 0.375;
  const int64_t band = std::clamp<int64_t>(height.output, 1, BandRows(machine, problem));
  const int64_t rows = CeilDiv(height.output, band) * height.Reach({0, band}).size();
  const double transform = kInputMixingCost * static_cast<double>(rows * width.input) *
                           static_cast<double>(DepthPoints(problem) * problem.inputs);
  return static_cast<double>(CeilDiv(depth.output, kDepthOutputs)) *
         (ColumnCost(panels, problem) * static_cast<double>(height.output * width.output) +
          transform);
}

OperatorPtr PlanDepthWinograd(const Machine& machine, const ConvProblem& problem) {
  return std::make_shared<DepthWinograd>(
      machine, problem, Panels(machine, Transformed(problem), Panels::Use::kDepthTile));
}

}  // namespace cuboid
