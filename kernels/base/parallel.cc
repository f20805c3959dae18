#include "kernels/base/parallel.h"

#include <omp.h>

#include <algorithm>
#include <array>

#include "kernels/base/memory.h"
#include "kernels/base/shape.h"
#include "kernels/base/status.h"

namespace cuboid {
namespace {

constexpr int kMaxShares = 64;

struct alignas(kCacheLine) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

bool IsCancelled(const Team& team) {
  return team.cancelled != nullptr && team.cancelled->load(std::memory_order_relaxed);
}

}  // namespace

void Team::CheckCancelled() const {
  if (IsCancelled(*this)) Fail(StatusCode::kCancelled, "the request was cancelled");
}

void internal::ParallelFor(const Team& team, int64_t tasks, TaskFunction function,
                           const void* closure) {
  if (team.threads == 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks && !IsCancelled(team); ++task) function(closure, task, 0);
    team.CheckCancelled();
    return;
  }
  // Neighbouring tasks share input, so contiguous shares keep it in one core's cache.
  std::array<Share, kMaxShares> shares;
  const int share_count = std::min(team.threads, kMaxShares);
  for (int i = 0; i < share_count; ++i) {
    const Range range = EvenPart(tasks, share_count, i);
    shares[i].next.store(range.begin, std::memory_order_relaxed);
    shares[i].end = range.end;
  }
#pragma omp parallel num_threads(team.threads)
  {
    const int thread = omp_get_thread_num();
    for (int i = 0; i < share_count; ++i) {
      Share& share = shares[(thread + i) % share_count];
      while (share.next.load(std::memory_order_relaxed) < share.end && !IsCancelled(team)) {
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) function(closure, task, thread);
      }
    }
  }
  team.CheckCancelled();
}

}  // namespace cuboid
