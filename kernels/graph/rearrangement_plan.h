// Runs an operator that only moves data. It needs no graph and keeps no planes: whatever part of
// the input is at hand goes straight to its places in the output.
#pragma once

#include "kernels/graph/plan.h"
#include "kernels/ops/rearrange/rearrangement.h"
#include "kernels/simd/isa.h"

namespace cuboid {

// The ports are "input" and "output".
PlanPtr PlanRearrangement(const Machine& machine, Rearrangement rearrangement,
                          const PlanOptions& options);

}  // namespace cuboid
