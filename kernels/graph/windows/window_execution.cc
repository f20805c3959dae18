// Works down the volume one layer of windows at a time: waits for the layer's input, runs and
// blends its windows, and sends the planes that no later layer touches.

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "kernels/base/layout.h"
#include "kernels/base/status.h"
#include "kernels/graph/windows/window_plan.h"

namespace cuboid {
namespace {

constexpr int64_t kFloat = sizeof(float);

class WindowExecution final : public Execution {
 public:
  WindowExecution(const WindowPlan& plan, Bindings bindings)
      : plan_(plan),
        depth_(plan.tiling[0]),
        sizes_(Layout(Format::kNchw, 3).SizesOf(plan.input.port().spec.shape)),
        bindings_(std::move(bindings)),
        buffer_(bindings_.buffers->Borrow(plan.bytes)),
        memory_(buffer_->data()) {
    if (plan.chunked) receiver_.emplace(plan.input, plan.received.In(memory_));
    for (const WindowOutput& output : plan.outputs) {
      blenders_.emplace_back(plan.machine, plan.tiling, plan.options, output.channels);
    }
  }

  State Step(const Team& team) override {
    team.CheckCancelled();
    if (sent_ < finished_) {
      Send(team);
    } else if (place_.batch == sizes_.batch) {
      return State::kDone;
    } else if (network_) {
      if (network_->Step(team) == State::kDone) FinishPass(team);
    } else if (const int64_t end = LayerPlanes().end; receiver_ && !receiver_->Await(end)) {
      return State::kNeedsInput;
    } else if (cleared_ < end) {
      Clear(team, {cleared_, std::min(cleared_ + plan_.slab_planes, end)});
    } else {
      StartPass(team);
    }
    return State::kRunning;
  }

  void Feed(const Team& team, int input, const Box& box, const std::byte* data) override {
    if (input != 0 || !receiver_) Fail(StatusCode::kInvalidArgument, "there is no input ", input);
    receiver_->Feed(team, box, data);
  }

 private:
  Range LayerPlanes() const {
    const Range planes = depth_.Covered(place_.index[0]);
    const int64_t first = place_.batch * depth_.length();
    return {first + planes.begin, first + planes.end};
  }

  bool Flipped(int axis) const { return (pass_ >> axis & 1) != 0; }

  Shape WindowShape(int64_t channels) const {
    const Axes3& window = plan_.options.window;
    return {window[0], window[1], window[2], channels};
  }

  void Clear(const Team& team, Range planes) {
    for (size_t i = 0; i < blenders_.size(); ++i) {
      blenders_[i].Clear(team, plan_.outputs[i].sums.In(memory_), planes);
    }
    cleared_ = planes.end;
  }

  // Copies some planes, which are adjacent in memory, of the current window's part of the input.
  void Gather(const Team& team, Range planes) const {
    const int64_t z = planes.begin - place_.batch * depth_.length();
    StridedCopy copy = {kFloat, {0, 0, 0, sizes_.channels}};
    copy.target_strides = DenseStrides(WindowShape(sizes_.channels));
    const std::byte* source = nullptr;
    if (receiver_) {
      copy.source_strides =
          DenseStrides(Shape{1, sizes_.spatial[1], sizes_.spatial[2], sizes_.channels});
      source = plan_.received.In(memory_).at<std::byte>(planes.begin);
    } else {
      const Port& port = plan_.input.port();
      const Shape strides = Permute(DenseStrides(port.spec.shape), port.axis_order);
      copy.source_strides.assign(strides.begin() + 1, strides.end());
      source = bindings_.inputs.at(0) + (place_.batch * strides[0] + z * strides[1]) * kFloat;
    }

    std::byte* target = memory_ + plan_.window_offset;
    for (int axis = 0; axis < 3; ++axis) {
      const AxisTiling& tiling = plan_.tiling[axis];
      const Range part =
          axis == 0 ? Range{z, z + planes.size()} : tiling.Covered(place_.index[axis]);
      const int64_t at = part.begin - tiling.Start(place_.index[axis]);
      copy.shape[axis] = part.size();
      int64_t& stride = copy.source_strides[axis];
      // A flipped axis is read backwards from its far end.
      const int64_t first = Flipped(axis) ? part.end - 1 : part.begin;
      source += (axis == 0 ? first - z : first) * stride * kFloat;
      target += (Flipped(axis) ? tiling.window() - at - part.size() : at) *
                copy.target_strides[axis] * kFloat;
      if (Flipped(axis)) stride = -stride;
    }
    Copy(plan_.machine, team, copy, source, target);
  }

  void StartPass(const Team& team) {
    std::byte* window = memory_ + plan_.window_offset;
    if (std::any_of(plan_.tiling.begin(), plan_.tiling.end(),
                    [](const AxisTiling& axis) { return axis.length() < axis.window(); })) {
      std::memset(window, 0, ElementCount(WindowShape(sizes_.channels)) * kFloat);
    }
    for (Range planes = LayerPlanes(); !planes.empty();) {
      const int64_t end =
          receiver_ ? std::min(planes.end, RoundUp(planes.begin + 1, plan_.received.ring.capacity))
                    : planes.end;
      Gather(team, {planes.begin, end});
      planes.begin = end;
    }
    Bindings bindings = {bindings_.buffers, bindings_.weights, {window}};
    for (const WindowOutput& output : plan_.outputs) {
      bindings.outputs.push_back(memory_ + output.scores_offset);
    }
    network_ = plan_.network->Start(std::move(bindings));
  }

  const std::byte* Unflip(const Team& team, const WindowOutput& output) const {
    const std::byte* scores = memory_ + output.scores_offset;
    if (pass_ == 0) return scores;
    const Shape shape = WindowShape(output.channels);
    StridedCopy copy = {kFloat, shape, DenseStrides(shape), DenseStrides(shape)};
    for (int axis = 0; axis < 3; ++axis) {
      if (!Flipped(axis)) continue;
      scores += (shape[axis] - 1) * copy.source_strides[axis] * kFloat;
      copy.source_strides[axis] = -copy.source_strides[axis];
    }
    Copy(plan_.machine, team, copy, scores, memory_ + plan_.unflipped_offset);
    return memory_ + plan_.unflipped_offset;
  }

  void FinishPass(const Team& team) {
    network_.reset();
    for (size_t i = 0; i < blenders_.size(); ++i) {
      const WindowOutput& output = plan_.outputs[i];
      blenders_[i].Add(team, output.sums.In(memory_), place_,
                       reinterpret_cast<const float*>(Unflip(team, output)));
    }
    if (plan_.options.mirror && ++pass_ < kMirrorPasses) return;
    pass_ = 0;
    int axis = 2;
    while (axis >= 0 && ++place_.index[axis] == plan_.tiling[axis].count())
      place_.index[axis--] = 0;
    if (axis < 0) ++place_.batch;
    finished_ = LayerPlanes().begin;
  }

  // Sends a slab of one output or, in the chunked transfers, one chunk of it.
  void Send(const Team& team) {
    const Range planes = {sent_, std::min(sent_ + plan_.slab_planes, finished_)};
    const WindowOutput& output = plan_.outputs[sending_];
    const Planes sums = output.sums.In(memory_);
    const Planes results = output.argmax ? output.labels.In(memory_) : sums;
    if (unsent_.empty()) {
      if (output.argmax) {
        // The sums have the same largest channel as the averages.
        output.argmax->Run({team, {&sums, 1}, results, planes});
      } else {
        blenders_[sending_].Average(team, sums, planes);
      }
      if (plan_.chunked) unsent_ = output.layout.Positions(planes);
    }
    if (plan_.chunked) {
      unsent_.begin = output.layout.SendChunk(team, results, unsent_, *bindings_.sink, sending_);
    } else {
      output.layout.Export(team, results, planes, bindings_.outputs.at(sending_));
    }
    if (!unsent_.empty() || ++sending_ < std::ssize(plan_.outputs)) return;
    sending_ = 0;
    sent_ = planes.end;
  }

  const WindowPlan& plan_;
  const AxisTiling& depth_;
  LayoutSizes sizes_;
  Bindings bindings_;
  std::shared_ptr<Buffer> buffer_;
  std::byte* memory_;
  std::optional<InputReceiver> receiver_;
  std::vector<Blender> blenders_;  // For each output.

  WindowPlace place_;
  // Bit i says whether axis i is flipped.
  int pass_ = 0;
  std::unique_ptr<Execution> network_;

  // How many planes of the sums have got this far.
  int64_t cleared_ = 0;
  int64_t finished_ = 0;
  int64_t sent_ = 0;
  int sending_ = 0;
  Range unsent_;
};

}  // namespace

std::unique_ptr<Execution> WindowPlan::Start(Bindings bindings) const {
  return std::make_unique<WindowExecution>(*this, std::move(bindings));
}

}  // namespace cuboid
