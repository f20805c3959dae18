#include "kernels/ops/strided_copy/strided_copy.h"

#include <algorithm>

#include "kernels/ops/strided_copy/loop_nest.h"

namespace cuboid {
namespace {

using copy::Loop;
using copy::LoopNest;

// Below this, choosing a method costs more than it saves.
constexpr int64_t kPlannedFromBytes = 256;

// Drops axes of length 1, merges those that are neighbours on both sides, and makes the innermost
// part of the unit if it is contiguous on both sides.
void AddLoops(LoopNest& nest, const StridedCopy& copy) {
  copy::Loops& loops = nest.loops;
  for (size_t axis = copy.shape.size(); axis-- > 0;) {
    if (copy.shape[axis] == 1) continue;
    const Loop loop = {copy.shape[axis], copy.source_strides[axis] * copy.element_size,
                       copy.target_strides[axis] * copy.element_size};
    int place = loops.size();
    while (place > 0 && loops[place - 1].target > loop.target) --place;
    loops.Insert(place, loop);
  }
  for (int i = loops.size() - 1; i > 0; --i) {
    Loop& inner = loops[i - 1];
    if (loops[i].source == inner.source * inner.count &&
        loops[i].target == inner.target * inner.count) {
      inner.count *= loops.Take(i).count;
    }
  }
  if (!loops.empty() && loops[0].source == nest.unit && loops[0].target == nest.unit) {
    nest.unit *= loops.Take(0).count;
  }
}

// Whether a register transposition would fill only a small part of its squares.
bool HasThinSide(const LoopNest& nest) {
  const int64_t side =
      std::min(nest.loops[0].count, nest.loops[nest.loops.Find(&Loop::source, nest.unit)].count);
  return side <= 4 || side * nest.unit < kTransposeBlock;
}

}  // namespace

void Copy(const Machine& machine, const Team& team, const StridedCopy& copy,
          const std::byte* source, std::byte* target) {
  const int64_t bytes = ElementCount(copy.shape) * copy.element_size;
  if (bytes == 0) return;
  LoopNest nest = {.kernels = &KernelsFor<CopyKernels>(machine.isa),
                   .source = source,
                   .target = target,
                   .unit = copy.element_size,
                   .loops = {},
                   .bytes = bytes,
                   .target_is_cold = copy.target_is_cold,
                   .has_few_line_buffers = machine.has_few_line_buffers};
  AddLoops(nest, copy);
  if (bytes >= kPlannedFromBytes) {
    const bool can_transpose = CanTranspose(nest);
    if ((!can_transpose || HasThinSide(nest)) && TryShuffled(team, nest)) return;
    if (can_transpose) return RunTransposed(team, nest);
  }
  RunUnits(team, nest);
}

}  // namespace cuboid
