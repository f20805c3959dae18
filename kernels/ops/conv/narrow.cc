#include "kernels/ops/conv/narrow.h"

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "kernels/base/text.h"
#include "kernels/ops/loops/output_plane.h"
#include "kernels/simd/narrow.h"

namespace cuboid {
namespace {

constexpr int64_t kMaxOutputs = 15;
constexpr int64_t kMaxBlockWidth = 512;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
constexpr int64_t kMaxPhases = 8;
constexpr double kTaskCycles = 1e6;

// The most taps that one output has. Only a transposed axis has a stride here.
int64_t LiveTaps(const StencilAxis& axis) { return CeilDiv(axis.taps, axis.stride); }

// Where an output takes a tap from, padding included, or nothing if it does not take that tap.
std::optional<int64_t> SourceOf(const StencilAxis& axis, int64_t output, int64_t tap) {
  if (!axis.transposed) return output + tap * axis.dilation - axis.pad_before;
  const int64_t spread = output + axis.pad_before - tap;
  return spread % axis.stride == 0 ? std::optional(spread / axis.stride) : std::nullopt;
}

// The taps along the width, for each phase in the order of the columns that they read.
struct WidthTaps {
  std::vector<NarrowPhase> phases;
  std::vector<int64_t> order;
  // The first column that output 0 and its phases read.
  int64_t left = std::numeric_limits<int64_t>::max();

  explicit WidthTaps(const ConvProblem& problem) {
    const StencilAxis& axis = problem.geometry.axes[2];
    for (int64_t output = 0; output < axis.stride; ++output) {
      NarrowPhase phase = {0, 0, std::ssize(order) * problem.inputs * problem.outputs};
      for (int64_t i = 0; i < axis.taps; ++i) {
        const int64_t tap = axis.transposed ? axis.taps - 1 - i : i;
        const std::optional<int64_t> column = SourceOf(axis, output, tap);
        if (!column) continue;
        if (phase.taps++ == 0) phase.first_column = *column;
        left = std::min(left, *column);
        order.push_back(tap);
      }
      phases.push_back(phase);
    }
    for (NarrowPhase& phase : phases) phase.first_column -= phase.taps > 0 ? left : 0;
  }
};

// A task walks down rows that lie a dilation apart. It keeps the stencil's input rows with their
// channels apart and their padding filled in, and replaces one row of each plane as it steps.
struct Blocks {
  int64_t across;
  int64_t width;  // In outputs of one phase.
  int64_t input_width;
  int64_t channel_stride;
  int64_t tap_rows;

  explicit Blocks(const StencilGeometry& geometry) {
    const auto& [depth, height, columns] = geometry.axes;
    const int64_t outputs = CeilDiv(columns.output, columns.stride);
    width = RoundUp(CeilDiv(outputs, CeilDiv(outputs, kMaxBlockWidth)), kLineFloats);
    across = CeilDiv(outputs, width);
    input_width = width + CeilDiv(columns.span() - 1, columns.stride);
    channel_stride = RoundUp(input_width, kLineFloats);
    tap_rows = LiveTaps(depth) * LiveTaps(height);
  }
};

double RowCost(const NarrowKernels& kernels, const ConvProblem& problem, const Blocks& blocks) {
  const auto& [depth, height, width] = problem.geometry.axes;
  const auto regroup = [&](int64_t channels) {
    constexpr int64_t kSquareCostPerVector = 14;
    return static_cast<double>(channels <= kernels.permuted_channels
                                   ? channels * (channels + 3)
                                   : RoundUp(channels, kernels.lanes) * kSquareCostPerVector);
  };
  // Most loads straddle cache lines, which is the limit when there are few outputs.
  const double products = problem.TapsPerOutput() *
                          static_cast<double>(width.stride * problem.inputs) *
                          std::max(static_cast<double>(problem.outputs), 2.5);
  const double split = static_cast<double>(depth.taps) /
                       static_cast<double>(depth.stride * height.stride) * regroup(problem.inputs);
  constexpr double kRowOverhead = 300;
  return ((products + regroup(width.stride * problem.outputs)) * static_cast<double>(blocks.width) +
          split * static_cast<double>(blocks.channel_stride)) /
             kernels.lanes +
         kRowOverhead;
}

class NarrowConv : public Operator {
 public:
  NarrowConv(const Machine& machine, const ConvProblem& problem)
      : Operator(problem.Output()),
        problem_(problem),
        taps_(problem),
        blocks_(problem.geometry),
        kernels_(KernelsFor<NarrowKernels>(machine.isa)),
        row_cost_(RowCost(kernels_, problem, blocks_)) {}

  std::string algorithm() const override { return "narrow"; }

  bool TakesVoxelStrides() const override { return true; }

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    const auto rows = static_cast<double>(problem_.geometry.axes[1].output * blocks_.across);
    return SlabEndWithinStep(begin, wanted, row_cost_ * rows);
  }

  int64_t Portions(Range planes) const override {
    const int64_t rows = planes.size() * problem_.geometry.axes[1].output * blocks_.across;
    return PortionsFor(row_cost_ * static_cast<double>(rows));
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    return input == 0 ? std::optional(problem_.geometry.InputPlanes(planes)) : std::nullopt;
  }

  int64_t ScratchBytes(int threads) const override {
    const int64_t lists = blocks_.tap_rows * int64_t{sizeof(NarrowTaps)} +
                          LiveTaps(problem_.geometry.axes[0]) * int64_t{sizeof(TapPlane)};
    return threads * (RowFloats() * 4 + RoundUp(lists, kCacheLine));
  }

  std::optional<Packing> packing() const override {
    const StencilAxis& width = problem_.geometry.axes[2];
    return Packing{1, problem_.geometry.taps() * problem_.inputs * problem_.outputs * 4,
                   problem_.PackingKey(width.transposed
                                           ? StrCat("narrow ", width.stride, " ", width.pad_before)
                                           : "narrow")};
  }

  void Pack(const Team& /*team*/, const std::byte* weights, std::byte* packed) const override {
    const ConvProblem& p = problem_;
    auto* to = reinterpret_cast<float*>(packed);
    for (int64_t first = 0; first < p.geometry.taps(); first += p.geometry.axes[2].taps) {
      const int64_t* order = taps_.order.data();
      for (const NarrowPhase& phase : taps_.phases) {
        for (int64_t i = 0; i < p.inputs * phase.taps; ++i) {
          const float* from = reinterpret_cast<const float*>(weights) +
                              p.TapOffset(first + order[i % phase.taps]) +
                              i / phase.taps * p.input_stride;
          for (int64_t o = 0; o < p.outputs; ++o) *to++ = from[o * p.output_stride];
        }
        order += phase.taps;
      }
    }
  }

  void Run(const RunArguments& arguments) const override {
    const StencilAxis& height = problem_.geometry.axes[1];
    const int64_t phases = std::min(height.dilation, height.output);
    // A task starts by copying a whole stencil's rows, so it should have as many, if time allows.
    const auto rows_within = [&](double cycles) {
      return static_cast<int64_t>(cycles / row_cost_);
    };
    const int64_t task_rows =
        std::max(rows_within(kTaskCycles),
                 std::clamp<int64_t>(rows_within(kStepCycles / 8), 1, height.taps));
    const int64_t pieces = CeilDiv(CeilDiv(height.output, height.dilation), task_rows);
    const int64_t per_plane = phases * pieces * blocks_.across;
    ParallelForPortion(
        arguments, arguments.planes.size() * per_plane, [&](int64_t task, int thread) {
          const int64_t phase = task % phases;
          const int64_t block = task % per_plane / phases;
          const Range steps = EvenPart(CeilDiv(height.output - phase, height.dilation), pieces,
                                       block / blocks_.across);
          RunRows(arguments, arguments.planes.begin + task / per_plane,
                  phase + steps.begin * height.dilation, steps.size(),
                  block % blocks_.across * blocks_.width,
                  reinterpret_cast<float*>(arguments.scratch + thread * ScratchBytes(1)));
        });
  }

 private:
  struct TapPlane {
    int64_t tap;
    const float* first_voxel;
  };

  int64_t RowWeights() const {
    return problem_.inputs * problem_.geometry.axes[2].taps * problem_.outputs;
  }
  int64_t InputRowFloats() const { return problem_.inputs * blocks_.channel_stride; }
  int64_t RowFloats() const {
    return blocks_.tap_rows * InputRowFloats() +
           (2 * std::ssize(taps_.phases) * problem_.outputs + 1) * blocks_.channel_stride;
  }

  // The input planes that an output plane reads.
  std::span<TapPlane> ListPlanes(const Planes& input, int64_t plane, Range columns,
                                 TapPlane* list) const {
    const StencilAxis& depth = problem_.geometry.axes[0];
    size_t count = 0;
    for (int64_t d = 0; d < depth.taps && !columns.empty(); ++d) {
      const int64_t z = SourceOf(depth, plane % depth.output, d).value_or(-1);
      if (z < 0 || z >= depth.input) continue;
      list[count++] = {d,
                       VoxelsOf(input, plane / depth.output * depth.input + z, columns.begin).data};
    }
    return {list, count};
  }

  // `first_column` counts the outputs of one phase.
  void RunRows(const RunArguments& arguments, int64_t plane, int64_t first_row, int64_t rows,
               int64_t first_column, float* scratch) const {
    const StencilAxis& height = problem_.geometry.axes[1];
    const StencilAxis& width = problem_.geometry.axes[2];
    const int64_t left = first_column + taps_.left;
    const Range columns = {std::max<int64_t>(left, 0),
                           std::min(left + blocks_.input_width, width.input)};
    auto* tap_rows = reinterpret_cast<NarrowTaps*>(scratch + RowFloats());
    const std::span planes = ListPlanes(arguments.inputs[0], plane, columns,
                                        reinterpret_cast<TapPlane*>(tap_rows + blocks_.tap_rows));
    NarrowRow row = {.tap_rows = tap_rows,
                     .phases = taps_.phases,
                     .dilation = width.dilation,
                     .inputs = problem_.inputs,
                     .outputs = problem_.outputs,
                     .channel_stride = blocks_.channel_stride,
                     .voxels = std::min(blocks_.width * width.stride,
                                        width.output - first_column * width.stride),
                     .scratch = scratch + blocks_.tap_rows * InputRowFloats()};
    std::fill(scratch, row.scratch, 0.0F);
    const OutputPlane target = OutputPlaneOf(arguments, output().shape, plane);
    const auto* weights = reinterpret_cast<const float*>(arguments.packed_weights);
    const int64_t voxel_stride = arguments.inputs[0].voxel_stride;
    const int64_t row_stride = width.input * voxel_stride;
    const int64_t slots = LiveTaps(height);

    int64_t last_kept = -1;
    for (int64_t step = 0; step < rows; ++step) {
      const int64_t output_row = first_row + step * height.dilation;
      row.first_voxel = output_row * width.output + first_column * width.stride;
      row.tap_row_count = 0;
      const int64_t last_old = last_kept;
      // The newest rows go first, which gives what they fetch the most time to arrive.
      for (int64_t i = 0; i < height.taps; ++i) {
        const int64_t h = height.transposed ? i : height.taps - 1 - i;
        const int64_t y = SourceOf(height, output_row, h).value_or(-1);
        if (y < 0 || y >= height.input) continue;
        float* kept = scratch + y / height.dilation % slots * InputRowFloats();
        for (const auto& [d, first] : planes) {
          Voxels<const float> wanted;
          if (y > last_old) {
            kernels_.split_channels({first + y * row_stride, voxel_stride}, columns.size(),
                                    problem_.inputs, kept + columns.begin - left,
                                    blocks_.channel_stride);
            if (y + height.dilation < height.input) {
              wanted = {first + (y + height.dilation) * row_stride, voxel_stride};
            }
          }
          tap_rows[row.tap_row_count++] = {kept, weights + (d * height.taps + h) * RowWeights(),
                                           wanted};
          kept += slots * InputRowFloats();
        }
        last_kept = std::max(last_kept, y);
      }
      if (row.tap_row_count > 0 && !tap_rows[row.tap_row_count - 1].wanted.data) {
        const auto [data, stride] = target.output;
        tap_rows[row.tap_row_count - 1].wanted = {data + row.first_voxel * stride, stride};
      }
      kernels_.convolve(row, target);
    }
  }

  ConvProblem problem_;
  WidthTaps taps_;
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
  const auto suits = [](const StencilAxis& axis) {
    return axis.transposed ? axis.dilation == 1 && axis.stride <= kMaxPhases : axis.stride == 1;
  };
  if (problem.groups > 1 || problem.outputs > kMaxOutputs ||
      kept_bytes > static_cast<double>(machine.l2_bytes) ||
      !std::all_of(axes.begin(), axes.end(), suits)) {
    return std::nullopt;
  }
  return RowCost(kernels, problem, blocks) *
         static_cast<double>(axes[0].output * axes[1].output * blocks.across);
}

OperatorPtr PlanNarrow(const Machine& machine, const ConvProblem& problem) {
  return std::make_shared<NarrowConv>(machine, problem);
}

}  // namespace cuboid
