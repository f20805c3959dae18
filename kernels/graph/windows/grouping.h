// How a team divides itself to run several passes of a network side by side.
//
// A team waits for its slowest thread after each slab, and a window's deep layers have too few
// tasks for a large one. Groups of a few threads each lose less, but each needs a pass's memory.
#pragma once

#include <chrono>
#include <cstdint>

namespace cuboid {

// Groups go on for this long in one step of the whole team, and then finish the step in hand.
inline constexpr std::chrono::milliseconds kGroupStepTime(40);

struct Grouping {
  int groups = 1;
  int threads = 1;  // In each.
  // If it is more than 1, group g keeps to NUMA node g mod `nodes`.
  int nodes = 1;
};

// The grouping that should finish `passes` soonest, with at most `most_groups`.
Grouping ChooseGrouping(int threads, int64_t passes, int nodes, int most_groups);

}  // namespace cuboid
