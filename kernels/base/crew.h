// Threads that stay together for many parallel loops: a leader, who starts each loop, and helpers,
// who take tasks from whichever loop is open.
//
// On a shared host any thread can lose its CPU for milliseconds, which is longer than most loops.
// So a loop ends when its tasks are done, whoever has come. And a thread that has run out of tasks
// gives its CPU to one that has lost its own in the middle of a task.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "kernels/base/cpus.h"
#include "kernels/base/loop.h"
#include "kernels/base/watched_counter.h"

namespace cuboid {

// It must outlive every call of its methods.
class Crew {
 public:
  explicit Crew(int threads) : members_(threads) {}

  // Makes the calling thread the leader, which is thread 0, and dismisses the helpers at its end.
  class Leadership {
   public:
    explicit Leadership(Crew& crew);
    Leadership(const Leadership&) = delete;
    Leadership& operator=(const Leadership&) = delete;
    ~Leadership();

   private:
    Crew& crew_;
    Crew* outer_;
  };
  // The crew that the calling thread leads. Null if there is none, and inside a task.
  static Crew* Led();

  // For the leader. Returns when no task is running and none is left.
  void Run(Loop& loop);
  // For each helper, with its own number from 1. Returns when it is dismissed.
  void Help(int thread);

 private:
  struct alignas(kCacheLine) Member {
    // Set before it first works.
    ThreadHandle handle;
    // Where it last began to work.
    std::atomic<int> cpu = -1;
    // Whether it has tasks of a kind that never waits.
    std::atomic<bool> is_computing = false;
    std::atomic<bool> is_watched = false;
  };

  void Work(int thread);
  void AwaitHelpers();
  void AwaitNextLoop(int thread, uint32_t phase);
  // Spins for a moment, or until is_over(). Returns a member that had tasks but no CPU, or null.
  template <typename IsOver>
  Member* Watch(int thread, const IsOver& is_over);
  // Brings `stalled` to the calling thread's CPU. Returns where one of the two may go instead.
  CpuList GiveCpuTo(const Member& stalled) const;

  std::vector<Member> members_;
  Loop* loop_ = nullptr;
  std::atomic<bool> is_dismissed_ = false;
  // Goes up as a loop opens and as it closes, so it is odd while helpers may enter.
  WatchedCounter phase_;
  // The helpers that are in the loop.
  WatchedCounter inside_;
};

}  // namespace cuboid
