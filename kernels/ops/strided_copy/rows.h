// Copies row by row of the target, while reading the source as nearly in sequence as that allows.
// Rows for a cold target are made in L1 and streamed from there.
#pragma once

#include <cstdint>

#include "kernels/ops/strided_copy/loop_nest.h"

namespace cuboid::copy {

// How the items of a row are moved.
struct RowMover {
  // Null for whole units.
  const ShufflePattern* pattern = nullptr;
  CopyKernels::Shuffle shuffle = nullptr;
  int64_t item_bytes = 1;
  // The items in one period of the pattern. A row has at least as many.
  int64_t period = 1;
};

// The first of `loops` runs along a row's items, and the others over the rows.
void RunRows(const Team& team, const LoopNest& nest, const Loops& loops, const RowMover& mover);

}  // namespace cuboid::copy
