// Crews and groups. The threads are the tests' own, so that they can be late or stay away, and so
// that ThreadSanitizer sees all that orders them.
#include "kernels/base/crew.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <latch>
#include <numeric>
#include <thread>

#include "kernels/base/status.h"
#include "kernels/base/teams.h"

namespace cuboid {
namespace {

// Leads a crew of `threads`, of which only `present` ever come.
void WithCrew(int threads, int present, const std::function<void()>& body) {
  Crew crew(threads);
  std::vector<std::jthread> helpers;
  for (int thread = 1; thread < present; ++thread) {
    helpers.emplace_back([&crew, thread] { crew.Help(thread); });
  }
  const Crew::Leadership leadership(crew);
  body();
}

// Each loop reads what other threads wrote in the one before, and uses a slot for each thread.
void ExpectLoopsInOrder(const Team& team, int loops) {
  std::vector<int> values(23);
  std::vector<int> tasks_of(team.threads);
  for (int loop = 0; loop < loops; ++loop) {
    ParallelFor(team, 23, [&](int64_t task, int thread) {
      ++tasks_of.at(thread);
      if (task % 8 == 0) std::this_thread::yield();
      int& value = values[(task + loop) % 23];
      value = value == loop ? loop + 1 : -1;
    });
  }
  EXPECT_EQ(values, std::vector<int>(23, loops));
  EXPECT_EQ(std::accumulate(tasks_of.begin(), tasks_of.end(), 0), 23 * loops);
}

// Ends only if all the team's threads work at once.
void Meet(const Team& team) {
  std::latch all(team.threads);
  ParallelFor(team, team.threads, [&](int64_t, int) { all.arrive_and_wait(); });
}

TEST(Crew, EndsALoopWhoeverHasCome) {
  for (const int present : {1, 2, 5}) WithCrew(5, present, [] { ExpectLoopsInOrder({5}, 200); });
}

TEST(Crew, LeavesOutThreadsBeyondALoopsTeam) {
  WithCrew(6, 6, [] { ExpectLoopsInOrder({2}, 100); });
}

TEST(Crew, WakesHelpersThatHaveFallenAsleep) {
  WithCrew(4, 4, [] {
    for (int i = 0; i < 3; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      Meet({4});
    }
  });
}

// A sleeping task looks like one that has lost its CPU.
TEST(Crew, LeavesThreadsThatItMovedAsFreeAsTheyWere) {
  const CpuList before = AllowedCpus();
  WithCrew(3, 3, [&] {
    for (int loop = 0; loop < 30; ++loop) {
      std::latch all(3);
      ParallelFor({3}, 3, [&](int64_t task, int) {
        all.arrive_and_wait();
        if (task == loop % 3) std::this_thread::sleep_for(std::chrono::microseconds(500));
      });
    }
    // While all three are in a task, none is moving another.
    std::latch all(3);
    std::latch checked(3);
    ParallelFor({3}, 3, [&](int64_t, int) {
      all.arrive_and_wait();
      EXPECT_EQ(AllowedCpus(), before);
      checked.arrive_and_wait();
    });
  });
}

TEST(Groups, EachRunOnceWhoeverHasCome) {
  const std::vector<const CpuList*> anywhere(3);
  for (const int present : {1, 3, 7}) {
    WithCrew(7, present, [&] {
      std::vector<int> runs(3);
      for (int step = 0; step < 20; ++step) {
        RunInGroups({7}, 2, anywhere, [&](int group, const Team& team) {
          EXPECT_EQ(team.threads, 2);
          ExpectLoopsInOrder(team, 5);
          ++runs[group];
        });
        ExpectLoopsInOrder({7}, 1);
      }
      EXPECT_EQ(runs, std::vector<int>(3, 20));
    });
  }
}

TEST(Groups, RunSideBySideWithAllTheirThreadsOnTheirOwnCpus) {
  const CpuList allowed = AllowedCpus();
  const std::vector<CpuList> nodes = {{allowed.front()}, {allowed.back()}};
  const std::vector<const CpuList*> cpus = {&nodes[0], &nodes[1]};
  WithCrew(6, 6, [&] {
    std::latch all(6);
    RunInGroups({6}, 3, cpus, [&](int group, const Team& team) {
      ParallelFor(team, 3, [&](int64_t, int) {
        all.arrive_and_wait();
        EXPECT_EQ(AllowedCpus(), nodes[group]);
      });
    });
    EXPECT_EQ(AllowedCpus(), allowed);
  });
}

TEST(Groups, PassOnAFailureOnceAllHaveEnded) {
  const std::vector<const CpuList*> anywhere(2);
  WithCrew(4, 4, [&] {
    bool other_ended = false;
    const auto fail = [&](int group, const Team& team) {
      Require(group == 1, "a failure");
      ExpectLoopsInOrder(team, 20);
      other_ended = true;
    };
    EXPECT_THROW(RunInGroups({4}, 2, anywhere, fail), Error);
    EXPECT_TRUE(other_ended);
    Meet({4});
  });
}

TEST(Groups, AllStopWhenCancelled) {
  const std::vector<const CpuList*> anywhere(2);
  WithCrew(4, 4, [&] {
    std::atomic<bool> cancelled = false;
    const auto endless = [&](int group, const Team& team) {
      while (true) {
        ParallelFor(team, 9, [&](int64_t, int) {
          if (group == 1) cancelled = true;
        });
      }
    };
    EXPECT_THROW(RunInGroups({4, &cancelled}, 2, anywhere, endless), Error);
  });
}

}  // namespace
}  // namespace cuboid
