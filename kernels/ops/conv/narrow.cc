#include "kernels/ops/conv/narrow.h"

#include <algorithm>

#include "kernels/ops/output_plane.h"
#include "kernels/simd/narrow.h"

namespace cuboid {
namespace {

constexpr int64_t kMaxOutputs = 15;
constexpr int64_t kMaxBlockWidth = 512;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
constexpr double kTaskCycles = 1e6;

// A task walks down rows that lie a dilation apart. It keeps the window's input rows with their
// channels apart and their padding filled in, and replaces one row of each plane as it steps.
struct Blocks {
  int64_t across;
  int64_t width;
  int64_t channel_stride;
  int64_t tap_rows;

  explicit Blocks(const WindowGeometry& geometry)
      : across(CeilDiv(geometry.axes[2].output, kMaxBlockWidth)),
        width(RoundUp(CeilDiv(geometry.axes[2].output, across), kLineFloats)),
        channel_stride(RoundUp(width + geometry.axes[2].span() - 1, kLineFloats)),
        tap_rows(geometry.axes[0].taps * geometry.axes[1].taps) {}
};

double RowCost(const NarrowKernels& kernels, const ConvProblem& problem, const Blocks& blocks) {
  const auto lanes = static_cast<double>(kernels.lanes);
  const auto inputs = static_cast<double>(problem.inputs);
  const auto outputs = static_cast<double>(problem.outputs);
  // Most loads straddle cache lines, which is the limit when there are few outputs.
  const double products = problem.TapsPerOutput() * inputs * std::max(outputs, 2.5);
  const auto regroup = [&](double channels) {
    return channels * (channels <= std::min(lanes - 1, 8.0) ? channels + 3 : 1.5 * lanes);
  };
  const double split = static_cast<double>(problem.geometry.axes[0].taps) * regroup(inputs);
  constexpr double kRowOverhead = 300;
  return ((products + regroup(outputs)) * static_cast<double>(blocks.width) +
          split * static_cast<double>(blocks.channel_stride)) /
             lanes +
         kRowOverhead;
}

class NarrowConv : public Operator {
 public:
  NarrowConv(const Machine& machine, const ConvProblem& problem)
      : Operator(problem.Output()),
        problem_(problem),
        blocks_(problem.geometry),
        kernels_(KernelsFor<NarrowKernels>(machine.isa)),
        row_cost_(RowCost(kernels_, problem, blocks_)) {}

  bool TakesVoxelStrides() const override { return true; }
  bool TakesEpilogue() const override { return true; }

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    const auto rows = static_cast<double>(problem_.geometry.axes[1].output * blocks_.across);
    return SlabEndWithinStep(begin, wanted, row_cost_ * rows);
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    return input == 0 ? std::optional(problem_.geometry.InputPlanes(planes)) : std::nullopt;
  }

  int64_t ScratchBytes(int threads) const override {
    return threads *
           (RowFloats() * 4 + RoundUp(blocks_.tap_rows * int64_t{sizeof(NarrowTaps)}, kCacheLine));
  }

  std::optional<Packing> packing() const override {
    return Packing{1, blocks_.tap_rows * RowWeights() * 4, problem_.PackingKey("narrow")};
  }

  void Pack(const Team& /*team*/, const std::byte* weights, std::byte* packed) const override {
    const ConvProblem& p = problem_;
    const int64_t taps = p.geometry.axes[2].taps;
    auto* to = reinterpret_cast<float*>(packed);
    for (int64_t row = 0; row < blocks_.tap_rows; ++row) {
      for (int64_t i = 0; i < p.inputs * taps; ++i) {
        const float* from = reinterpret_cast<const float*>(weights) +
                            p.TapOffset(row * taps + i % taps) + i / taps * p.input_stride;
        for (int64_t o = 0; o < p.outputs; ++o) *to++ = from[o * p.output_stride];
      }
    }
  }

  void Run(const RunArguments& arguments) const override {
    const WindowAxis& height = problem_.geometry.axes[1];
    const int64_t phases = std::min(height.dilation, height.output);
    const int64_t task_rows = std::max(static_cast<int64_t>(kTaskCycles / row_cost_), height.taps);
    const int64_t pieces = CeilDiv(CeilDiv(height.output, height.dilation), task_rows);
    const int64_t per_plane = phases * pieces * blocks_.across;
    ParallelFor(arguments.team, arguments.planes.size() * per_plane, [&](int64_t task, int thread) {
      const int64_t phase = task % phases;
      const int64_t block = task % per_plane / phases;
      const Range steps =
          EvenPart(CeilDiv(height.output - phase, height.dilation), pieces, block / blocks_.across);
      RunRows(arguments, arguments.planes.begin + task / per_plane,
              phase + steps.begin * height.dilation, steps.size(),
              block % blocks_.across * blocks_.width,
              reinterpret_cast<float*>(arguments.scratch + thread * ScratchBytes(1)));
    });
  }

 private:
  int64_t RowWeights() const {
    return problem_.inputs * problem_.geometry.axes[2].taps * problem_.outputs;
  }
  int64_t InputRowFloats() const { return problem_.inputs * blocks_.channel_stride; }
  int64_t RowFloats() const {
    return blocks_.tap_rows * InputRowFloats() + 2 * problem_.outputs * blocks_.channel_stride;
  }

  void RunRows(const RunArguments& arguments, int64_t plane, int64_t first_row, int64_t rows,
               int64_t first_column, float* scratch) const {
    const WindowAxis& depth = problem_.geometry.axes[0];
    const WindowAxis& height = problem_.geometry.axes[1];
    const WindowAxis& width = problem_.geometry.axes[2];
    const int64_t left = first_column - width.pad_before;
    const Range columns = {std::max<int64_t>(left, 0),
                           std::min(left + blocks_.width + width.span() - 1, width.input)};
    auto* tap_rows = reinterpret_cast<NarrowTaps*>(scratch + RowFloats());
    NarrowRow row = {.tap_rows = tap_rows,
                     .taps = width.taps,
                     .dilation = width.dilation,
                     .inputs = problem_.inputs,
                     .outputs = problem_.outputs,
                     .channel_stride = blocks_.channel_stride,
                     .voxels = std::min(blocks_.width, width.output - first_column),
                     .scratch = scratch + blocks_.tap_rows * InputRowFloats()};
    std::fill(scratch, row.scratch, 0.0F);
    const OutputPlane target = OutputPlaneOf(arguments, output().shape, plane);
    const auto* weights = reinterpret_cast<const float*>(arguments.packed_weights);

    for (int64_t step = 0; step < rows; ++step) {
      const int64_t output_row = first_row + step * height.dilation;
      row.first_voxel = output_row * width.output + first_column;
      row.tap_row_count = 0;
      for (int64_t d = 0; d < depth.taps && !columns.empty(); ++d) {
        const int64_t z = plane % depth.output + d * depth.dilation - depth.pad_before;
        if (z < 0 || z >= depth.input) continue;
        for (int64_t h = 0, slot = step % height.taps; h < height.taps; ++h, ++slot) {
          const int64_t y = output_row + h * height.dilation - height.pad_before;
          if (y < 0 || y >= height.input) continue;
          float* kept =
              scratch +
              (d * height.taps + slot - (slot < height.taps ? 0 : height.taps)) * InputRowFloats();
          const auto source = [&](int64_t source_row) {
            return VoxelsOf(arguments.inputs[0], plane / depth.output * depth.input + z,
                            source_row * width.input + columns.begin);
          };
          if (step == 0 || h + 1 == height.taps) {
            kernels_.split_channels(source(y), columns.size(), problem_.inputs,
                                    kept + columns.begin - left, blocks_.channel_stride);
          }
          Voxels<const float> wanted = {kept, 0};
          if (h + 1 == height.taps && y + height.dilation < height.input) {
            wanted = source(y + height.dilation);
          } else if (row.tap_row_count == 0) {
            wanted = {target.output.data + row.first_voxel * target.output.stride,
                      target.output.stride};
          }
          tap_rows[row.tap_row_count++] = {kept, weights + (d * height.taps + h) * RowWeights(),
                                           wanted};
        }
      }
      kernels_.convolve(row, target);
    }
  }

  ConvProblem problem_;
  Blocks blocks_;
  const NarrowKernels& kernels_;
  double row_cost_;
};

}  // namespace

std::optional<double> NarrowCost(const Machine& machine, const ConvProblem& problem) {
  const auto& axes = problem.geometry.axes;
  const NarrowKernels& kernels = KernelsFor<NarrowKernels>(machine.isa);
  const Blocks blocks(problem.geometry);
  const double kept_bytes = 4.0 * static_cast<double>(blocks.tap_rows) *
                            static_cast<double>(problem.inputs) *
                            static_cast<double>(blocks.channel_stride);
  if (problem.groups > 1 || problem.outputs > kMaxOutputs || axes[0].transposed ||
      kept_bytes > static_cast<double>(machine.l2_bytes) ||
      std::any_of(axes.begin(), axes.end(), [](const WindowAxis& a) { return a.stride > 1; })) {
    return std::nullopt;
  }
  return RowCost(kernels, problem, blocks) *
         static_cast<double>(axes[0].output * axes[1].output * blocks.across);
}

OperatorPtr PlanNarrow(const Machine& machine, const ConvProblem& problem) {
  return std::make_shared<NarrowConv>(machine, problem);
}

}  // namespace cuboid
