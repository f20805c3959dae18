#include "kernels/graph/windows/round.h"

#include <algorithm>
#include <utility>

#include "kernels/base/teams.h"
#include "kernels/graph/plan/timed_step.h"
#include "kernels/graph/windows/window_copy.h"

namespace cuboid {

Round::Round(const WindowKernel& kernel, const Bindings& bindings, const NetworkWeights& weights,
             const NodeLabel& cutting)
    : kernel_(kernel),
      bindings_(bindings),
      weights_(weights),
      cutting_(cutting),
      buffer_(bindings.buffers->Borrow(kernel.buffer_bytes())),
      lanes_(kernel.grouping().groups),
      sum_(buffer_->data()) {
  for (Lane& lane : lanes_) {
    lane.window = sum_;
    lane.scores = lane.window + RoundUp(kernel.window().bytes(), kCacheLine);
    sum_ = lane.scores + RoundUp(kernel.scores().bytes(), kCacheLine);
  }
}

void Round::Start(const std::vector<WindowPass>& passes) {
  size_ = passes.size();
  is_running_ = true;
  for (int i = 0; i < std::ssize(passes); ++i) {
    Lane& lane = lanes_[i];
    const size_t network = passes[i].index / kernel_.flips().size();
    lane.pass = passes[i];
    lane.is_cut = lane.is_done = false;
    lane.network = StartProgram(kernel_.networks()[network],
                                {.buffers = bindings_.buffers,
                                 .weights = bindings_.weights,
                                 .inputs = {lane.window},
                                 .outputs = {lane.scores},
                                 .profile = ProfileOf(lane)},
                                weights_.For(i, network));
  }
}

void Round::Step(const Team& team, const Planes& input) {
  if (lanes_.size() == 1) {
    StepLane(team, input, lanes_[0]);
  } else {
    StepInGroups(team, input);
  }
  is_running_ = !std::ranges::all_of(lanes_, &Lane::is_done);
  if (is_running_) return;
  // The pool lends first what came back last, so each lane gets the same memory, on its own node.
  for (size_t i = size_; i-- > 0;) lanes_[i].network.reset();
}

bool Round::AddToSum(const Team& team, size_t i) {
  const int64_t index = lanes_[i].pass.index;
  const int64_t terms = kernel_.passes_per_sum();
  if (terms == 1) {
    sum_ = lanes_[i].scores;
  } else if (index % terms == 0) {
    std::swap(sum_, lanes_[i].scores);
  } else {
    AddUnflipped(kernel_, team, reinterpret_cast<float*>(lanes_[i].scores), kernel_.FlipOf(index),
                 reinterpret_cast<float*>(sum_));
  }
  return (index + 1) % terms == 0;
}

Profile* Round::ProfileOf(Lane& lane) const {
  return bindings_.profile != nullptr && lanes_.size() > 1 ? &lane.profile : bindings_.profile;
}

void Round::StepLane(const Team& team, const Planes& input, Lane& lane) const {
  if (std::exchange(lane.is_cut, true)) {
    lane.is_done = lane.network->Step(team) == Execution::State::kDone;
    return;
  }
  const TimedStep timed(ProfileOf(lane), cutting_);
  CutWindow(kernel_, team, input, lane.pass.place, kernel_.FlipOf(lane.pass.index),
            reinterpret_cast<float*>(lane.window));
}

void Round::StepInGroups(const Team& team, const Planes& input) {
  const std::vector<int> lanes = UnfinishedLanes();
  ++steps_;
  std::vector<const CpuList*> cpus(lanes.size());
  std::ranges::transform(lanes, cpus.begin(), [&](int lane) { return kernel_.CpusOf(lane); });
  const Profile::Clock::time_point start = Profile::Clock::now();
  RunInGroups(team, kernel_.grouping().threads, cpus, [&](int group, const Team& own) {
    Lane& lane = lanes_[lanes[group]];
    do {
      StepLane(own, input, lane);
    } while (!lane.is_done && Profile::Clock::now() < start + kGroupStepTime);
  });
  if (bindings_.profile == nullptr) return;
  std::vector<Profile> parts;
  parts.reserve(lanes.size());
  for (const int lane : lanes) parts.push_back(std::exchange(lanes_[lane].profile, {}));
  bindings_.profile->RecordSideBySide(parts, start);
}

// In the order of the groups that take them. Those of one node change groups at each step, so that
// a group that shares a CPU with another program holds up each a little, and not the whole round.
std::vector<int> Round::UnfinishedLanes() const {
  const int nodes = kernel_.grouping().nodes;
  std::vector<int> lanes;
  for (int node = 0; node < nodes; ++node) {
    const auto first = std::ssize(lanes);
    for (int lane = node; lane < std::ssize(lanes_); lane += nodes) {
      if (!lanes_[lane].is_done) lanes.push_back(lane);
    }
    const int64_t count = std::ssize(lanes) - first;
    if (count == 0) continue;
    std::rotate(lanes.begin() + first, lanes.begin() + first + steps_ % count, lanes.end());
  }
  return lanes;
}

}  // namespace cuboid
