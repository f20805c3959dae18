// The one OpenMP loop. Everything that computes in parallel goes through it.
#pragma once

#include <atomic>
#include <cstdint>

namespace cuboid {

// The threads that serve one piece of work. libgomp keeps a pool for each calling thread and ends
// threads when a team shrinks, so a caller should always bring the same number.
struct Team {
  int threads = 1;
  // Polled between tasks. May be null.
  const std::atomic<bool>* cancelled = nullptr;

  // Throws CANCELLED once the flag is set.
  void CheckCancelled() const;
};

namespace internal {
using TaskFunction = void (*)(const void* closure, int64_t task, int thread);
void ParallelFor(const Team& team, int64_t tasks, TaskFunction function, const void* closure);
}  // namespace internal

// Calls body(task, thread) for each task in [0, tasks), where thread < team.threads. A thread
// works through a contiguous share of the tasks, then takes from the shares of others. A task
// should last from tens of microseconds to a few milliseconds, and must not throw. A single task
// runs on the caller without waking the team. Throws CANCELLED if the team was cancelled.
template <typename Body>
void ParallelFor(const Team& team, int64_t tasks, const Body& body) {
  internal::ParallelFor(
      team, tasks,
      [](const void* closure, int64_t task, int thread) {
        (*static_cast<const Body*>(closure))(task, thread);
      },
      &body);
}

}  // namespace cuboid
