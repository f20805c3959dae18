// Shares the rows of some planes among a team.
#pragma once

#include <cstdint>

#include "kernels/base/parallel.h"
#include "kernels/base/shape.h"

namespace cuboid {

// Calls body(plane, row) in tasks of a worthwhile size.
template <typename Body>
void ForEachRow(const Team& team, Range planes, Range rows, int64_t row_floats, const Body& body) {
  constexpr int64_t kTaskFloats = int64_t{1} << 15;
  const int64_t total = planes.size() * rows.size();
  const int64_t tasks = CeilDiv(total, CeilDiv(kTaskFloats, row_floats));
  ParallelFor(team, tasks, [&](int64_t task, int /*thread*/) {
    const Range part = EvenPart(total, tasks, task);
    for (int64_t i = part.begin; i < part.end; ++i) {
      body(planes.begin + i / rows.size(), rows.begin + i % rows.size());
    }
  });
}

}  // namespace cuboid
