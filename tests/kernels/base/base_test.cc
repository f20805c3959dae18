#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>

#include "kernels/base/box.h"
#include "kernels/base/coverage.h"
#include "kernels/base/memory.h"
#include "kernels/base/parallel.h"
#include "kernels/base/shape.h"
#include "kernels/base/status.h"

namespace cuboid {
namespace {

TEST(Shape, RefusesNegativeAndOverflowingSizes) {
  EXPECT_EQ(ElementCount(Shape{8300, 512, 512}), 2175795200);
  EXPECT_EQ(ElementCount(Shape{}), 1);
  EXPECT_EQ(ElementCount(Shape{4, 0, 2}), 0);
  EXPECT_THROW(ElementCount(Shape{2, -1}), Error);
  EXPECT_THROW(ElementCount(Shape{int64_t{1} << 32, int64_t{1} << 32}), Error);
  EXPECT_THROW(ElementCount(Shape{0, int64_t{1} << 40, int64_t{1} << 40}), Error);
  EXPECT_THROW(CheckedAdd(kMaxSize, 1), Error);
}

TEST(Coverage, ContiguousBoxesInOrderGrowThePrefix) {
  const Shape tensor = {2, 3, 5, 7};
  const AxisOrder order = {0, 2, 3, 1};
  for (const int64_t limit : {1, 2, 4, 20, 22, 105, 300}) {
    const BoxGrid grid(tensor, ContiguousBoxShape(tensor, order, limit), order);
    Coverage coverage(tensor, order);
    int64_t sent = 0;
    for (int64_t i = 0; i < grid.size(); ++i) {
      ASSERT_LE(ElementCount(grid[i].shape), limit);
      coverage.Add(grid[i]);
      sent += ElementCount(grid[i].shape);
      ASSERT_EQ(coverage.prefix(), sent);
    }
    EXPECT_TRUE(coverage.complete());
  }
}

TEST(Coverage, TakesAnyOrderAndRefusesRepeats) {
  const Shape tensor = {5, 6, 7};
  const BoxGrid grid(tensor, {2, 4, 3}, {0, 1, 2});
  std::vector<int64_t> sequence(grid.size());
  std::iota(sequence.begin(), sequence.end(), 0);
  std::shuffle(sequence.begin(), sequence.end(), std::mt19937(1));
  Coverage coverage(tensor, {2, 0, 1});
  for (const int64_t index : sequence) {
    EXPECT_FALSE(coverage.complete());
    coverage.Add(grid[index]);
    EXPECT_THROW(coverage.Add({grid[index].offset, {1, 1, 1}}), Error);
  }
  EXPECT_TRUE(coverage.complete());
  EXPECT_THROW(coverage.Add({{5, 0, 0}, {1, 1, 1}}), Error);
}

TEST(ParallelFor, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5, 70}) {
    std::vector<std::atomic<int>> counts(333);
    ParallelFor({threads}, 333,
                [&](int64_t task, int thread) { counts[task] += thread < threads; });
    EXPECT_EQ(std::count(counts.begin(), counts.end(), 1), 333);
  }
}

TEST(ParallelFor, StopsWhenCancelled) {
  std::atomic<bool> cancelled = false;
  std::atomic<int> ran = 0;
  const auto cancel = [&](int64_t, int) {
    ++ran;
    cancelled = true;
  };
  EXPECT_THROW(ParallelFor({2, &cancelled}, 1000, cancel), Error);
  EXPECT_LE(ran, 2);
}

TEST(BufferPool, ReusesWithinItsCapacity) {
  constexpr int64_t kMiB = int64_t{1} << 20;
  BufferPool pool(5 * kMiB);
  const std::byte* first = pool.Borrow(2 * kMiB)->data();
  EXPECT_EQ(pool.idle_bytes(), 2 * kMiB);
  EXPECT_EQ(pool.Borrow(2 * kMiB - 100)->data(), first);
  const auto large = pool.Borrow(4 * kMiB);
  EXPECT_EQ(pool.idle_bytes(), 0);
}

}  // namespace
}  // namespace cuboid
