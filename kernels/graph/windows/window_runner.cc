// Makes a slab of a sliding-window node: runs the networks on each window of its layers, blends the
// results into the output, and averages the planes that no later layer touches.

#include <algorithm>
#include <utility>

#include "kernels/graph/timed_step.h"
#include "kernels/graph/windows/window_copy.h"
#include "kernels/graph/windows/window_kernel.h"

namespace cuboid {
namespace {

// What one step clears or averages.
constexpr int64_t kStepBytes = int64_t{8} << 20;

class WindowRunner final : public SubgraphRunner {
 public:
  WindowRunner(const WindowKernel& kernel, const Bindings& bindings, NodeLabel label,
               Progress& progress)
      : kernel_(kernel),
        bindings_(bindings),
        progress_(progress),
        cutting_(label),
        blending_(std::move(label)),
        blender_(kernel.machine(), kernel.tiling(), kernel.options(), kernel.output().shape[4],
                 std::ssize(kernel.networks()), std::ssize(kernel.flips())),
        weights_(kernel.networks().size()) {
    cutting_.algorithm = "cut";
    blending_.algorithm = "blend";
  }

  bool Step(const Team& team, const Planes& input, const Planes& output, Range planes) override {
    const int64_t step_planes = std::max<int64_t>(kStepBytes / output.plane_bytes, 1);
    const bool has_windows =
        place_.batch < kernel_.output().shape[0] && LayerPlanes().begin < planes.end;
    if (network_) {
      if (network_->Step(team) == Execution::State::kDone) FinishPass(team, output);
    } else if (has_windows && cleared_ < LayerPlanes().end) {
      const TimedStep timed(bindings_.profile, blending_);
      const int64_t end = std::min(cleared_ + step_planes, LayerPlanes().end);
      blender_.Clear(team, output, {std::exchange(cleared_, end), end});
    } else if (has_windows) {
      StartPass(team, input);
    } else {
      const TimedStep timed(bindings_.profile, blending_);
      buffer_.reset();
      const int64_t end = std::min(averaged_ + step_planes, planes.end);
      blender_.Average(team, output, {std::exchange(averaged_, end), end});
    }
    return averaged_ == planes.end;
  }

 private:
  Range LayerPlanes() const {
    const AxisTiling& depth = kernel_.tiling()[0];
    const Range planes = depth.Covered(place_.index[0]);
    const int64_t first = place_.batch * depth.length();
    return {first + planes.begin, first + planes.end};
  }

  int flip() const { return kernel_.flips()[pass_ % kernel_.flips().size()]; }

  std::byte* window() const { return buffer_->data(); }
  std::byte* sum() const { return window() + RoundUp(kernel_.window().bytes(), kCacheLine); }
  // The first pass starts the sum.
  std::byte* scores() const {
    return pass_ % kernel_.passes_per_sum() == 0
               ? sum()
               : sum() + RoundUp(kernel_.scores().bytes(), kCacheLine);
  }

  void StartPass(const Team& team, const Planes& input) {
    const TimedStep timed(bindings_.profile, cutting_);
    if (!buffer_) buffer_ = bindings_.buffers->Borrow(kernel_.buffer_bytes());
    CutWindow(kernel_, team, input, place_, flip(), reinterpret_cast<float*>(window()));
    const size_t network = pass_ / kernel_.flips().size();
    network_ = StartProgram(kernel_.networks()[network],
                            {.buffers = bindings_.buffers,
                             .weights = bindings_.weights,
                             .inputs = {window()},
                             .outputs = {scores()},
                             .profile = bindings_.profile},
                            &weights_[network]);
  }

  void FinishPass(const Team& team, const Planes& output) {
    const TimedStep timed(bindings_.profile, blending_);
    network_.reset();
    ++progress_.done;
    auto* total = reinterpret_cast<float*>(sum());
    if (pass_ % kernel_.passes_per_sum() > 0)
      AddUnflipped(kernel_, team, reinterpret_cast<const float*>(scores()), flip(), total);
    if (++pass_ % kernel_.passes_per_sum() > 0) return;
    blender_.Add(team, output, place_, pass_ / kernel_.passes_per_sum() - 1, total);
    if (pass_ < kernel_.passes_per_window()) return;
    pass_ = 0;
    int axis = 2;
    while (axis >= 0 && ++place_.index[axis] == kernel_.tiling()[axis].count()) {
      place_.index[axis--] = 0;
    }
    if (axis < 0) ++place_.batch;
  }

  const WindowKernel& kernel_;
  const Bindings& bindings_;
  Progress& progress_;
  NodeLabel cutting_;
  NodeLabel blending_;
  Blender blender_;
  // For each network, so that it is packed once for all windows.
  std::vector<PackedWeights> weights_;
  std::shared_ptr<Buffer> buffer_;

  WindowPlace place_;
  // Counts through the flips of each network in turn.
  int64_t pass_ = 0;
  std::unique_ptr<Execution> network_;
  // How many planes of the output have got this far.
  int64_t cleared_ = 0;
  int64_t averaged_ = 0;
};

}  // namespace

std::unique_ptr<SubgraphRunner> WindowKernel::Start(const Bindings& bindings,
                                                    const NodeLabel& label,
                                                    Progress& progress) const {
  return std::make_unique<WindowRunner>(*this, bindings, label, progress);
}

}  // namespace cuboid
