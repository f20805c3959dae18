// What PlanSlidingWindows decides, for its executions to follow.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/graph/plan.h"
#include "kernels/graph/ports.h"
#include "kernels/graph/windows/blender.h"
#include "kernels/ops/operator.h"

namespace cuboid {

// A channels-last ring of planes within an execution's memory.
struct RingPlace {
  int64_t offset = 0;
  Planes ring;

  Planes In(std::byte* memory) const {
    return {memory + offset, ring.capacity, ring.plane_bytes, ring.voxel_stride};
  }
};

struct WindowOutput {
  PortLayout layout;
  int64_t channels = 0;
  // Null unless the scores are reduced to labels.
  OperatorPtr argmax;
  // The network's result for one window.
  int64_t scores_offset = 0;
  RingPlace sums;
  RingPlace labels;
};

struct WindowPlan final : Plan {
  WindowPlan(const Machine& machine, const SlidingWindowOptions& options, Tiling tiling,
             PortLayout input)
      : machine(machine), options(options), tiling(std::move(tiling)), input(std::move(input)) {}

  const PlanInfo& info() const override { return description; }
  std::unique_ptr<Execution> Start(Bindings bindings) const override;

  Machine machine;
  SlidingWindowOptions options;
  Tiling tiling;
  PortLayout input;
  bool chunked = false;
  // Runs on one window, whole and channels-last.
  PlanPtr network;
  std::vector<WindowOutput> outputs;
  // The planes that one step clears or finishes.
  int64_t slab_planes = 1;

  int64_t window_offset = 0;
  // Room for a mirrored result once it is flipped back.
  int64_t unflipped_offset = 0;
  RingPlace received;
  int64_t bytes = 0;
  PlanInfo description;
};

}  // namespace cuboid
