#include "kernels/base/parallel.h"

#include <omp.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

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

// While it lives, the thread's arithmetic takes subnormal numbers as zero. On many processors each
// one would cost as much as a hundred other operations, and trained weights can be full of them.
class FlushSubnormals {
 public:
  FlushSubnormals() { Write(before_ | kFlushBits); }
  ~FlushSubnormals() { Write(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero.
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;  // FPCR.FZ.
  static uint64_t Read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t Read() { return 0; }
  static void Write(uint64_t /*mode*/) {}
#endif

  const uint64_t before_ = Read();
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
    const FlushSubnormals flush;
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
    const FlushSubnormals flush;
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
