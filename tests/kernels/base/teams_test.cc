// Teams on OpenMP's threads, and the CPUs that their groups keep to.
#include "kernels/base/teams.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <latch>
#include <limits>

#include "kernels/base/status.h"

namespace cuboid {
namespace {

TEST(HoldTeam, BringsAllThreadsAndPassesOnAFailure) {
  const auto meet_and_fail = [] {
    std::latch all(4);
    ParallelFor({4}, 4, [&](int64_t, int) { all.arrive_and_wait(); });
    Fail(StatusCode::kInternal, "a failure");
  };
  EXPECT_THROW(HoldTeam(4, meet_and_fail), Error);
}

// Code between two loops must round alike whether or not it runs in a group.
TEST(RunInGroups, FlushesSubnormalsOnlyInTheGroupsLoops) {
  const auto sees_subnormals = [] {
    const volatile float tiny = std::numeric_limits<float>::denorm_min();
    return tiny * 0x1p60F > 0;
  };
  for (const int threads : {1, 2, 6}) {
    std::atomic<int> between = 0;
    std::atomic<int> within = 0;
    RunInGroups({threads}, 2, std::vector<const CpuList*>(3), [&](int, const Team& team) {
      between += sees_subnormals() ? 1 : 0;
      ParallelFor(team, 99, [&](int64_t, int) { within += sees_subnormals() ? 1 : 0; });
    });
    EXPECT_EQ(between, 3);
    EXPECT_EQ(within, 0);
  }
}

TEST(NumaNodes, AreUsedOnlyIfTheAllowedCpusAreSpreadEvenly) {
  const std::filesystem::path folder = ::testing::TempDir() + StrCat("cpus", getpid());
  for (int cpu = 0; cpu < 6; ++cpu) {
    std::filesystem::create_directories(folder / StrCat("cpu", cpu, "/node", cpu % 2));
    std::filesystem::create_directories(folder / StrCat("cpu", cpu, "/topology"));
  }
  EXPECT_EQ(NumaNodes({0, 1, 2, 5}, folder), (std::vector<CpuList>{{0, 2}, {1, 5}}));
  EXPECT_TRUE(NumaNodes({0, 1, 2, 4}, folder).empty());
  EXPECT_TRUE(NumaNodes({0, 2, 4}, folder).empty());
  EXPECT_TRUE(NumaNodes({0, 1, 6, 7}, folder).empty());
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace cuboid
