#include "kernels/ops/scan/reframe.h"

#include <memory>

#include "kernels/base/status.h"
#include "kernels/ops/strided_copy/strided_copy.h"

namespace cuboid::scan {
namespace {

// The outputs that lie within an input axis of `length` voxels.
Range Inside(const Reframe::Axis& axis, int64_t length) {
  const int64_t first = axis.step > 0 ? -axis.start : axis.start - length + 1;
  return {std::clamp<int64_t>(first, 0, axis.size),
          std::clamp<int64_t>(first + length, 0, axis.size)};
}

class ReframeOperator final : public Operator {
 public:
  ReframeOperator(const Machine& machine, const Reframe& reframe, const TensorSpec& input,
                  const TensorSpec& output)
      : Operator(output),
        machine_(machine),
        reframe_(reframe),
        input_(input),
        pads_(reframe.Pads(SizeOfVolume(input))) {
    reframe_.fill.resize(input.shape[4]);
    for (int a = 0; a < 3; ++a) {
      inside_[a] = Inside(reframe.axes[a], input.shape[1 + reframe.axes[a].source]);
    }
  }

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    // Planes that were the input's columns share its cache lines, so they are taken together.
    const int64_t voxel_bytes = SizeOf(input_.type) * input_.shape[4];
    const int64_t least = reframe_.axes[0].source == 2 ? CeilDiv(64, voxel_bytes) : 1;
    return std::min(begin + RoundUp(wanted, least), output().shape[1]);
  }

  std::optional<Range> InputPlanes(int /*input*/, Range planes) const override {
    if (!reframe_.Streams()) return std::nullopt;
    const int64_t start = reframe_.axes[0].start;
    const int64_t depth = input_.shape[1];
    return Range{std::clamp<int64_t>(start + planes.begin, 0, depth - 1),
                 std::clamp<int64_t>(start + planes.end, 1, depth)};
  }

  void Run(const RunArguments& arguments) const override {
    if (pads_) Fill(arguments);
    if (inside_[1].empty() || inside_[2].empty()) return;
    const Planes& input = arguments.inputs[0];
    const int64_t end = std::min(arguments.planes.end, inside_[0].end);
    for (int64_t plane = std::max(arguments.planes.begin, inside_[0].begin); plane < end;) {
      // As far as neither ring wraps around.
      int64_t count =
          std::min(end - plane, arguments.output.capacity - plane % arguments.output.capacity);
      if (reframe_.Streams()) {
        count = std::min(count, input.capacity - (reframe_.axes[0].start + plane) % input.capacity);
      }
      CopyPlanes(arguments, {plane, plane + count});
      plane += count;
    }
  }

 private:
  void CopyPlanes(const RunArguments& arguments, Range planes) const {
    const int64_t element = SizeOf(input_.type);
    const int64_t channels = input_.shape[4];
    const Planes& input = arguments.inputs[0];
    const Index3 from = {input.plane_bytes / element, input_.shape[3] * channels, channels};
    const Index3 to = {arguments.output.plane_bytes / element, output().shape[3] * channels,
                       channels};
    const std::array<Range, 3> box = {planes, inside_[1], inside_[2]};
    StridedCopy copy = {element, Shape(4, channels), Shape(4, 1), Shape(4, 1)};
    Index3 first = {};
    std::optional<int> left_to_flip;
    for (int a = 0; a < 3; ++a) {
      const Reframe::Axis& axis = reframe_.axes[a];
      first[axis.source] = axis.start + axis.step * box[a].begin;
      copy.shape[a] = box[a].size();
      copy.source_strides[a] = axis.step * from[axis.source];
      copy.target_strides[a] = to[a];
      // A copy has no vectors for reading single elements backwards.
      if (copy.source_strides[a] == -1 && axis.source == 2) {
        left_to_flip = a;
        first[2] -= box[a].size() - 1;
        copy.source_strides[a] = 1;
      }
    }
    Copy(machine_, arguments.team, copy,
         input.at<std::byte>(first[0]) + (first[1] * from[1] + first[2] * from[2]) * element,
         arguments.output.at<std::byte>(planes.begin) +
             (box[1].begin * to[1] + box[2].begin * to[2]) * element);
    if (left_to_flip)
      VisitElementType([&]<typename T>(T) { Flip<T>(arguments, box, *left_to_flip); });
  }

  // Reverses one axis of a box of the output, which has one channel.
  template <typename T>
  void Flip(const RunArguments& arguments, const std::array<Range, 3>& box, int axis) const {
    const auto row_at = [&](const std::array<int64_t, 2>& at) {
      return arguments.output.at<T>(at[0]) + at[1] * output().shape[3] + box[2].begin;
    };
    const int64_t width = box[2].size();
    ForEachRow(arguments.team, output(), box[0], [&](int64_t plane, int64_t row, int) {
      if (row < box[1].begin || row >= box[1].end) return;
      const std::array<int64_t, 2> here = {plane, row};
      T* values = row_at(here);
      if (axis == 2) return std::reverse(values, values + width);
      std::array<int64_t, 2> there = here;
      there[axis] = box[axis].begin + box[axis].end - 1 - here[axis];
      if (there <= here) return;
      T* others = row_at(there);
      const int64_t count = width;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) std::swap(values[i], others[i]);
    });
  }

  template <typename Visit>
  void VisitElementType(const Visit& visit) const {
    if (input_.type == DataType::kFp32) return visit(float{});
    if (input_.type == DataType::kInt16) return visit(int16_t{});
    VisitLabelType(input_.type, visit);
  }

  // Writes the voxels that lie outside the input.
  void Fill(const RunArguments& arguments) const {
    const int64_t width = output().shape[3];
    const auto holds = [](Range range, int64_t i) { return i >= range.begin && i < range.end; };
    ForEachRow(arguments.team, output(), arguments.planes, [&](int64_t plane, int64_t row, int) {
      const Range kept = holds(inside_[0], plane) && holds(inside_[1], row) ? inside_[2] : Range{};
      for (const Range voxels : {Range{0, kept.begin}, Range{kept.end, width}}) {
        FillVoxels(arguments.output.at<std::byte>(plane), row * width + voxels.begin,
                   voxels.size());
      }
    });
  }

  void FillVoxels(std::byte* plane, int64_t first, int64_t count) const {
    const std::vector<float>& fill = reframe_.fill;
    const auto write = [&]<typename T>(T) {
      T* to = reinterpret_cast<T*>(plane) + first * std::ssize(fill);
      if (fill.size() == 1) return static_cast<void>(std::fill_n(to, count, fill[0]));
      for (int64_t i = 0; i < count; ++i) to = std::copy(fill.begin(), fill.end(), to);
    };
    VisitElementType(write);
  }

  Machine machine_;
  Reframe reframe_;
  TensorSpec input_;
  bool pads_;
  std::array<Range, 3> inside_;
};

}  // namespace

Reframe Reframe::Identity(const Index3& size) { return Turn(size, {0, 1, 2}); }

Reframe Reframe::Turn(const Index3& input, const std::array<int, 3>& order,
                      const std::array<bool, 3>& flips) {
  Reframe turn;
  for (int a = 0; a < 3; ++a) {
    const int64_t size = input[order[a]];
    turn.axes[a] = {order[a], flips[a] ? size - 1 : 0, flips[a] ? -1 : 1, size};
  }
  return turn;
}

bool Reframe::Pads(const Index3& input) const {
  return std::ranges::any_of(
      axes, [&](const Axis& axis) { return Inside(axis, input[axis.source]).size() < axis.size; });
}

Reframe Reframe::Inverse(const Index3& input) const {
  Reframe inverse;
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = axes[a];
    inverse.axes[axis.source] = {a, -axis.start * axis.step, axis.step, input[axis.source]};
  }
  return inverse;
}

std::optional<Reframe> Reframe::Then(const Reframe& next, const Index3& input) const {
  const bool next_pads = next.Pads(size());
  // One copy has one fill, and would read the voxels that this one cut off.
  if (next_pads && (Pads(input) || Inverse(input).Pads(size()))) return std::nullopt;
  Reframe both = {{}, next_pads ? next.fill : fill};
  for (int a = 0; a < 3; ++a) {
    const Axis& second = next.axes[a];
    const Axis& first = axes[second.source];
    both.axes[a] = {first.source, first.start + first.step * second.start, first.step * second.step,
                    second.size};
  }
  return both;
}

TensorSpec Reframe::Output(Specs inputs) const {
  RequireValues(inputs[0], kKind);
  const int64_t channels = inputs[0].shape[4];
  Require(std::ssize(fill) <= channels, "fill has ", fill.size(), " values, for ", channels,
          " channels");
  TensorSpec output = VolumeSpec(inputs[0].type, size(), channels);
  RequireVolume(output, kKind);
  return output;
}

OperatorPtr Reframe::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<ReframeOperator>(target.machine, *this, inputs[0], Output(inputs));
}

}  // namespace cuboid::scan
