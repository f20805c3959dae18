#include "kernels/graph/windows/grouping.h"

#include <algorithm>

#include "kernels/base/shape.h"

namespace cuboid {
namespace {

// Smaller groups would crowd each other out of the cache that they share.
constexpr int kLeastGroupThreads = 4;
// The part of one thread's time for a pass that more threads do not shorten. See `bench/run hosts`.
constexpr double kUnsharedPart = 0.01;
// More groups take more memory and wait for one another after each step, so they must gain this.
constexpr double kLeastGain = 1.05;

double TimeFor(const Grouping& grouping, int64_t passes) {
  const auto rounds = static_cast<double>(CeilDiv(passes, grouping.groups));
  return rounds * (1.0 / grouping.threads + kUnsharedPart);
}

}  // namespace

Grouping ChooseGrouping(int threads, int64_t passes, int nodes, int most_groups) {
  most_groups = std::min(most_groups, threads / kLeastGroupThreads);
  if (most_groups < nodes) nodes = 1;
  Grouping best = {1, threads};
  for (int groups = nodes; groups <= most_groups; groups += nodes) {
    const Grouping other = {groups, threads / groups, nodes};
    if (TimeFor(other, passes) * kLeastGain < TimeFor(best, passes)) best = other;
  }
  return best;
}

}  // namespace cuboid
