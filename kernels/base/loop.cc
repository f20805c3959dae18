#include "kernels/base/loop.h"

#include <algorithm>
#include <optional>

#include "kernels/base/shape.h"
#include "kernels/base/subnormals.h"

namespace cuboid {

Loop::Loop(const Team& team, int64_t tasks, internal::TaskFunction function, const void* closure,
           Kind kind)
    : share_count_(std::min(team.threads, kMaxShares)),
      team_(team),
      function_(function),
      closure_(closure),
      kind_(kind) {
  for (int i = 0; i < share_count_; ++i) {
    const Range range = EvenPart(tasks, share_count_, i);
    shares_[i].next.store(range.begin, std::memory_order_relaxed);
    shares_[i].end = range.end;
  }
}

void Loop::RunTasks(int thread) {
  if (thread >= team_.threads) return;
  std::optional<FlushSubnormals> flush;
  if (kind_ == Kind::kArithmetic) flush.emplace();
  for (int i = 0; i < share_count_; ++i) {
    Share& share = shares_[(thread + i) % share_count_];
    while (share.next.load(std::memory_order_relaxed) < share.end && !IsCancelled(team_)) {
      const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) function_(closure_, task, thread);
    }
  }
}

}  // namespace cuboid
