// The tasks of one parallel loop, and how threads divide them.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "kernels/base/memory.h"
#include "kernels/base/parallel.h"

namespace cuboid {

inline bool IsCancelled(const Team& team) {
  return team.cancelled != nullptr && team.cancelled->load(std::memory_order_relaxed);
}

// Thread-safe. Neighbouring tasks share input, so each thread starts on a contiguous share, which
// keeps that input in one core's cache. It then takes from the shares of others.
class Loop {
 public:
  // A task of kArithmetic never waits, and runs with subnormal numbers flushed. A task of kGroups
  // is a thread's stay in a smaller crew, which runs loops of its own.
  enum class Kind { kArithmetic, kGroups };

  Loop(const Team& team, int64_t tasks, internal::TaskFunction function, const void* closure,
       Kind kind = Kind::kArithmetic);

  Kind kind() const { return kind_; }
  // Runs tasks until none is left to begin, or the team is cancelled.
  void RunTasks(int thread);

 private:
  static constexpr int kMaxShares = 64;
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::array<Share, kMaxShares> shares_;
  int share_count_;
  Team team_;
  internal::TaskFunction function_;
  const void* closure_;
  Kind kind_;
};

}  // namespace cuboid
