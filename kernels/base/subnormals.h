// The floating-point mode in which all tasks compute.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <cstdint>

namespace cuboid {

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

}  // namespace cuboid
