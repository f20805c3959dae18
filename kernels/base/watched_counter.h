// A number that threads can sleep on.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

#include "kernels/base/memory.h"

namespace cuboid {

// std::atomic::wait would do, if it had a timeout.
class alignas(kCacheLine) WatchedCounter {
 public:
  uint32_t value() const { return value_.load(); }
  // Returns the new value.
  uint32_t Add(int change) { return value_ += change; }

  // Sleeps if the value is still `seen`, until Wake or the timeout. It may return early.
  void Sleep(uint32_t seen, const timespec* timeout = nullptr) {
    ++sleepers_;
    syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, timeout);
    --sleepers_;
  }
  void Wake() {
    if (sleepers_ > 0) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

 private:
  std::atomic<uint32_t> value_ = 0;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace cuboid
