// Keeps a team together between its parallel loops, and divides it into groups.
#pragma once

#include <functional>
#include <span>

#include "kernels/base/cpus.h"
#include "kernels/base/parallel.h"

namespace cuboid {

// Calls `body` on this thread, inside one OpenMP region whose other threads serve its parallel
// loops. Without that each loop is a region, which waits for every thread at both ends.
void HoldTeam(int threads, const std::function<void()>& body);

// Calls body(group, its team) once for each entry of `cpus`, side by side as far as `team` has the
// threads. Each group has `threads` of them, which keep to its CPUs unless that entry is null.
// Returns when all calls have, and then throws what the first group that failed has thrown.
void RunInGroups(const Team& team, int threads, std::span<const CpuList* const> cpus,
                 const std::function<void(int group, const Team&)>& body);

}  // namespace cuboid
