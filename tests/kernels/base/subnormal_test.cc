// The floating-point mode inside and after a parallel loop.

#include <gtest/gtest.h>

#include <atomic>
#include <limits>

#include "kernels/base/parallel.h"

namespace cuboid {
namespace {

bool SeesSubnormals() {
  const volatile float tiny = std::numeric_limits<float>::denorm_min();
  return tiny * 0x1p60F > 0;
}

TEST(ParallelFor, FlushesSubnormalsOnEveryThreadAndLeavesTheCallersModeAlone) {
  for (const int threads : {1, 3}) {
    std::atomic<int> seen = 0;
    ParallelFor({threads}, 999,
                [&](int64_t /*task*/, int /*thread*/) { seen += SeesSubnormals() ? 1 : 0; });
    EXPECT_EQ(seen, 0);
    EXPECT_TRUE(SeesSubnormals());
  }
}

}  // namespace
}  // namespace cuboid
