// Passes that run side by side, one for each group of the team. Each leaves its scores in a buffer
// of its own, so nothing here decides the order in which they are summed.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/graph/windows/network_weights.h"
#include "kernels/graph/windows/window_kernel.h"

namespace cuboid {

// One run of one network on one window.
struct WindowPass {
  WindowPlace place;
  // Counts through the flips of each network in turn.
  int64_t index = 0;
};

// It serves one round after another, and holds their memory.
class Round {
 public:
  // All must outlive it.
  Round(const WindowKernel& kernel, const Bindings& bindings, const NetworkWeights& weights,
        const NodeLabel& cutting);

  // At most one pass for each group.
  void Start(const std::vector<WindowPass>& passes);
  bool is_running() const { return is_running_; }
  void Step(const Team& team, const Planes& input);

  // Once it has run:
  size_t size() const { return size_; }
  const WindowPass& pass(size_t i) const { return lanes_[i].pass; }
  // Adds a pass to the sum of those before it, or starts a new sum, which later rounds leave alone.
  // Returns whether the sum is now ready to be blended.
  bool AddToSum(const Team& team, size_t i);
  const float* sum() const { return reinterpret_cast<float*>(sum_); }

 private:
  // What one pass works with.
  struct Lane {
    std::byte* window = nullptr;
    std::byte* scores = nullptr;
    WindowPass pass;
    std::unique_ptr<Execution> network;
    bool is_cut = false;
    bool is_done = true;
    // Of the present step, where there are several groups.
    Profile profile;
  };

  Profile* ProfileOf(Lane& lane) const;
  void StepLane(const Team& team, const Planes& input, Lane& lane) const;
  void StepInGroups(const Team& team, const Planes& input);
  std::vector<int> UnfinishedLanes() const;

  const WindowKernel& kernel_;
  const Bindings& bindings_;
  const NetworkWeights& weights_;
  const NodeLabel& cutting_;
  std::shared_ptr<Buffer> buffer_;
  std::vector<Lane> lanes_;
  std::byte* sum_ = nullptr;
  size_t size_ = 0;
  bool is_running_ = false;
  int64_t steps_ = 0;
};

}  // namespace cuboid
