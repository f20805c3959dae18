// Turns a graph into a plan: fuses it, orders its work in slabs of planes, and lays out its memory.
#pragma once

#include "kernels/graph/graph.h"
#include "kernels/graph/plan.h"

namespace cuboid {

// The plan's ports are the graph's, in the same order. In the chunked transfers the largest input
// is the one that streams.
PlanPtr Compile(const Graph& graph, const PlanOptions& options);

}  // namespace cuboid
