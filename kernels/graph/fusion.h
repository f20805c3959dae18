// Merges pointwise nodes into the nodes before them, so that they cost no pass over memory.
#pragma once

#include <vector>

#include "kernels/graph/graph.h"

namespace cuboid {

// The result has the same ports. Nodes that no output needs may remain in it.
Graph FusePointwise(const Graph& graph);

// How often each value is read, by output ports and by the nodes that those depend on.
std::vector<int> CountUses(const Graph& graph);

}  // namespace cuboid
