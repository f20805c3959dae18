// Makes a slab of a sliding-window node under skip_background: runs what the region asks for until
// it stops growing, and then averages the slab's cells that lie in it.

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/graph/plan/timed_step.h"
#include "kernels/graph/windows/foreground.h"
#include "kernels/graph/windows/region.h"
#include "kernels/graph/windows/round.h"
#include "kernels/graph/windows/rows.h"
#include "kernels/graph/windows/skipping_kernel.h"

namespace cuboid {
namespace {

class SkippingRunner final : public SubgraphRunner {
 public:
  SkippingRunner(const SkippingKernel& kernel, const Bindings& bindings, const NodeLabel& label,
                 Progress& progress)
      : kernel_(kernel),
        windows_(kernel.windows()),
        bindings_(bindings),
        progress_(progress),
        cutting_(label),
        searching_(label),
        blending_(label),
        channels_(kernel.output().shape[4]),
        flips_(std::ssize(windows_.flips())),
        possible_in_pass_(TestFor(kLookProbability)),
        sure_in_pass_(TestFor(kSureProbability)),
        possible_in_flips_(TestFor(kLookProbability, flips_)),
        at_edge_(TestFor(kGrowthProbability)),
        blender_(windows_.machine(), windows_.tiling(), windows_.options(), channels_,
                 std::ssize(windows_.networks()), flips_, kernel.reach()),
        sums_(kernel.SumsRing(kernel.reach())),
        sums_memory_(sums_.capacity * sums_.plane_bytes),
        weights_(windows_, bindings) {
    sums_.data = sums_memory_.data();
    cutting_.algorithm = "cut";
    searching_.algorithm = "search";
    blending_.algorithm = "blend";
  }

  bool Step(const Team& team, const Planes& input, const Planes& output, Range planes) override {
    if (planes.begin != slab_begin_) BeginSlab(planes.begin);
    if (!weights_.is_ready()) {
      weights_.Step(team);
    } else if (round_ && round_->is_running()) {
      round_->Step(team, input);
    } else if (round_ && used_ < round_->size()) {
      UsePass(team, used_++);
    } else if (!StartRound() && !Grow()) {
      round_.reset();
      Finish(team, output, planes);
      return true;
    }
    return false;
  }

 private:
  ForegroundTest TestFor(float probability, int64_t passes = 1) const {
    return {windows_.options().skip_background.value(), channels_, probability, passes};
  }

  void BeginSlab(int64_t plane) {
    const int64_t depth = kernel_.output().shape[1];
    slab_begin_ = plane;
    batch_ = plane / depth;
    if (plane % depth == 0) region_.emplace(windows_.tiling(), kernel_.cells());
    const int64_t cells = kernel_.cells()[0].Holding(plane % depth);
    region_->MoveTo(cells, kernel_.LayersNeededBy(cells));
  }

  int64_t PassesOf(const WindowTask& task) const {
    if (!task.targets.empty()) return windows_.passes_per_window();
    return task.look == Look::kSecond ? flips_ : 1;
  }

  bool HasUnstartedPass() const { return !tasks_.empty() && started_ < PassesOf(tasks_.back()); }

  // Returns false if the region has nothing to run.
  bool StartRound() {
    tasks_.erase(tasks_.begin(), tasks_.end() - (HasUnstartedPass() ? 1 : 0));
    task_of_lane_.clear();
    std::vector<WindowPass> passes;
    while (std::ssize(passes) < windows_.grouping().groups) {
      if (!HasUnstartedPass()) {
        std::optional<WindowTask> task = region_->Next();
        if (!task) break;
        tasks_.push_back(std::move(*task));
        started_ = 0;
      }
      passes.push_back({{batch_, tasks_.back().window}, started_++});
      task_of_lane_.push_back(tasks_.size() - 1);
    }
    const int64_t skipped = region_->TakeSkipped() * windows_.passes_per_window();
    progress_.done += skipped;
    progress_.saved += skipped;
    if (passes.empty()) return false;
    if (!round_) round_.emplace(windows_, bindings_, weights_, cutting_);
    round_->Start(passes);
    used_ = 0;
    return true;
  }

  void UsePass(const Team& team, size_t lane) {
    WindowTask& task = tasks_[task_of_lane_[lane]];
    const int64_t index = round_->pass(lane).index;
    const bool completes_sum = AddToSum(team, lane);
    const bool has_looked = SearchLooks(team, task, index);
    int64_t new_passes = 1;
    // A look that has chosen its own window is the start of that window's passes.
    if (has_looked && task.targets.empty() && lane + 1 == round_->size() &&
        region_->IsNext(task.window)) {
      task = region_->Next().value();
      SearchLooks(team, task, index);
      // The earlier ones were counted as extra.
      progress_.saved += index;
      new_passes += index;
    }
    if (task.targets.empty() || task.is_late) {
      progress_.saved -= new_passes;
    } else {
      progress_.done += new_passes;
    }
    if (completes_sum) Blend(team, task, index / windows_.passes_per_sum());
  }

  bool AddToSum(const Team& team, size_t lane) {
    const TimedStep timed(bindings_.profile, blending_);
    return round_->AddToSum(team, lane);
  }

  void Blend(const Team& team, const WindowTask& task, int64_t network) {
    const TimedStep timed(bindings_.profile, blending_);
    if (network == 0) {
      for (const Bounds& voxels : task.to_clear) blender_.Clear(team, sums_, voxels);
    }
    for (const Bounds& voxels : task.targets) {
      blender_.Add(team, sums_, {.index = task.window}, network, round_->sum(), voxels);
    }
  }

  // Reports the task's looks that end with the pass `index`, and returns whether any does.
  bool SearchLooks(const Team& team, WindowTask& task, int64_t index) {
    const TimedStep timed(bindings_.profile, searching_);
    const auto search = [&](const ForegroundTest& test) {
      return SearchOfSum(team, task.window, test);
    };
    const bool ends_first = task.look == Look::kFirst;
    if (ends_first)
      region_->ReportFirstLook(task, search(sure_in_pass_), search(possible_in_pass_));
    const bool ends_second = task.look == Look::kSecond && index + 1 == flips_;
    if (ends_second) region_->ReportSecondLook(task, search(possible_in_flips_));
    return ends_first || ends_second;
  }

  Region::Search SearchOfSum(const Team& team, const Axes3& window,
                             const ForegroundTest& test) const {
    const Bounds whole = BoundsFrom([&](int a) {
      const AxisTiling& axis = windows_.tiling()[a];
      return Range{axis.Start(window[a]), axis.Start(window[a]) + axis.window()};
    });
    return [this, whole, &team, &test](const Bounds& voxels) {
      const Range xs = voxels[2];
      std::atomic<bool> found = false;
      ForEachRow(team, voxels[0], voxels[1], xs.size() * channels_, [&](int64_t z, int64_t y) {
        const float* row = round_->sum() + RankIn(whole, {z, y, xs.begin}) * channels_;
        if (!found && test.FindsAny(row, xs.size())) found = true;
      });
      return found.load();
    };
  }

  bool Grow() {
    const TimedStep timed(bindings_.profile, searching_);
    std::vector<float> row;
    return region_->Grow([&](const Bounds& voxels) {
      const Range xs = voxels[2];
      row.resize(xs.size() * channels_);
      return AnyIn({voxels[0], voxels[1], Range{0, 1}}, [&](const Axes3& at) {
        RequireFiniteHalfSums(blender_.AverageRow(sums_, at[0], at[1], xs, row.data()));
        return at_edge_.FindsAny(row.data(), xs.size());
      });
    });
  }

  void Finish(const Team& team, const Planes& output, Range planes) const {
    const TimedStep timed(bindings_.profile, blending_);
    const Shape& shape = kernel_.output().shape;
    const Cells& cells = kernel_.cells();
    const int64_t row_floats = shape[3] * channels_;
    std::atomic<bool> are_finite = true;
    ForEachRow(team, planes, {0, shape[2]}, row_floats, [&](int64_t plane, int64_t y) {
      const int64_t z = plane % shape[1];
      Axes3 cell = {cells[0].Holding(z), cells[1].Holding(y), 0};
      for (; cell[2] < cells[2].count(); ++cell[2]) {
        const Range xs = cells[2].Elements(cell[2]);
        float* scores = output.at<float>(plane) + y * row_floats + xs.begin * channels_;
        if (!region_->Holds(cell)) {
          possible_in_pass_.FillWithBackground(scores, xs.size());
        } else if (!blender_.AverageRow(sums_, z, y, xs, scores)) {
          are_finite = false;
        }
      }
    });
    RequireFiniteHalfSums(are_finite);
  }

  const SkippingKernel& kernel_;
  const WindowKernel& windows_;
  const Bindings& bindings_;
  Progress& progress_;
  NodeLabel cutting_;
  NodeLabel searching_;
  NodeLabel blending_;
  int64_t channels_;
  int64_t flips_;
  ForegroundTest possible_in_pass_;
  ForegroundTest sure_in_pass_;
  ForegroundTest possible_in_flips_;
  ForegroundTest at_edge_;
  Blender blender_;
  // Each entry of the batch starts again at plane 0 of this.
  Planes sums_;
  Buffer sums_memory_;
  NetworkWeights weights_;

  int64_t slab_begin_ = -1;
  int64_t batch_ = 0;
  std::optional<Region> region_;
  std::optional<Round> round_;
  // Those with passes in the round, and how many of the last one's passes have begun.
  std::vector<WindowTask> tasks_;
  int64_t started_ = 0;
  std::vector<size_t> task_of_lane_;
  // How many of the round's passes have been searched and summed.
  size_t used_ = 0;
};

}  // namespace

std::unique_ptr<SubgraphRunner> SkippingKernel::Start(const Bindings& bindings,
                                                      const NodeLabel& label,
                                                      Progress& progress) const {
  return std::make_unique<SkippingRunner>(*this, bindings, label, progress);
}

}  // namespace cuboid
