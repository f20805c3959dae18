#include "kernels/graph/profile.h"

namespace cuboid {
namespace {

// Keeps the profile within the megabyte that one reply may hold.
constexpr int64_t kMaxListedSteps = 50'000;

int64_t Nanoseconds(Profile::Clock::duration time) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

}  // namespace

void Profile::Record(const NodeLabel& label, Clock::time_point start, double flops) {
  const int64_t duration = Nanoseconds(Clock::now() - start);
  if (steps_ == 0) origin_ = start;
  const auto key = std::tie(label.name, label.kind, label.algorithm, label.shape);
  auto row = rows_.find(key);
  if (row == rows_.end()) {
    row = rows_.emplace(key, nodes_.size()).first;
    nodes_.push_back({label});
  }
  NodeProfile& node = nodes_[row->second];
  node.compute_ns += duration;
  node.flops += flops;
  if (++steps_ > kMaxListedSteps) return;
  node.step_start_ns.push_back(Nanoseconds(start - origin_));
  node.step_duration_ns.push_back(duration);
}

}  // namespace cuboid
