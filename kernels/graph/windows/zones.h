// Cuts voxels into zones, in each of which every voxel has the same cells within a margin of it.
// One search of a zone then tells whether those cells are wanted.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/graph/windows/bounds.h"
#include "kernels/graph/windows/cells.h"

namespace cuboid {

// Calls visit(zone, the cells near it).
template <typename Visit>
void ForEachZone(const Cells& cells, const Bounds& voxels, const Axes3& margin,
                 const Visit& visit) {
  struct Run {
    Range elements;
    Range cells;
  };
  std::array<std::vector<Run>, 3> runs;
  for (int a = 0; a < 3; ++a) {
    for (int64_t i = voxels[a].begin; i < voxels[a].end; ++i) {
      const Range near = cells[a].Touching({i - margin[a], i + margin[a] + 1});
      if (runs[a].empty() || runs[a].back().cells != near) runs[a].push_back({{i, i}, near});
      ++runs[a].back().elements.end;
    }
  }
  for (const Run& z : runs[0]) {
    for (const Run& y : runs[1]) {
      for (const Run& x : runs[2]) {
        visit(Bounds{z.elements, y.elements, x.elements}, Bounds{z.cells, y.cells, x.cells});
      }
    }
  }
}

}  // namespace cuboid
