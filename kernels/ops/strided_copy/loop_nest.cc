#include "kernels/ops/strided_copy/loop_nest.h"

#include <cstdlib>
#include <limits>
#include <utility>

#include "kernels/base/memory.h"

namespace cuboid::copy {

int Loops::Find(int64_t Loop::*side, int64_t stride) const {
  for (int i = 0; i < size_; ++i) {
    if (loops_[i].*side == stride) return i;
  }
  return -1;
}

int64_t Loops::iterations() const {
  int64_t product = 1;
  for (const Loop& loop : *this) product *= loop.count;
  return product;
}

Offsets Loops::At(int64_t iteration) const {
  Offsets offsets;
  for (const Loop& loop : *this) {
    if (iteration == 0) break;
    offsets.source += iteration % loop.count * loop.source;
    offsets.target += iteration % loop.count * loop.target;
    iteration /= loop.count;
  }
  return offsets;
}

void Loops::SortBySource() {
  // Loops that repeat the source go outside, still in the target's order.
  const auto key = [](const Loop& loop) {
    return std::pair(loop.source == 0 ? std::numeric_limits<int64_t>::max() : std::abs(loop.source),
                     loop.target);
  };
  std::sort(begin(), end(), [&](const Loop& a, const Loop& b) { return key(a) < key(b); });
}

void PrefetchEnds(const UnitRows& runs) {
  if (runs.align_begin && runs.align_end) return;
  const auto partial = [](const std::byte* edge) {
    return reinterpret_cast<uintptr_t>(edge) % kCacheLine != 0;
  };
  for (int64_t i = 0; i < runs.count; ++i) {
    const std::byte* begin = runs.target + i * runs.target_stride;
    if (!runs.align_begin && partial(begin)) __builtin_prefetch(begin, 1);
    if (!runs.align_end && partial(begin + runs.unit)) __builtin_prefetch(begin + runs.unit - 1, 1);
  }
}

}  // namespace cuboid::copy
