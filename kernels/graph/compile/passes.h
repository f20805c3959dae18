// The passes that make a program. Each fills in a part of it, in this order.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/graph/execute/program.h"

namespace cuboid {

// `kernels` has one entry for each node, which is null unless it computes.
Program BuildActions(const Graph& graph, const std::vector<SlabProducerPtr>& kernels,
                     PortTransfers transfers);

// Has layers tally the moments for their normalisations. No operator may be replaced after it.
void TallyMoments(Program& program);

// Each action runs only when a later one needs its planes, about `slab_bytes` at a time. So a chain
// of operators that are local along depth keeps a few planes of each value, and one that needs a
// whole tensor makes that tensor whole.
void ScheduleSteps(Program& program, const Machine& machine, const Team& team, int64_t slab_bytes);

// Stores share the arena's bytes where they do not need them at the same time.
void PlaceStores(Program& program);

}  // namespace cuboid
