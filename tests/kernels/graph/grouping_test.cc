#include "kernels/graph/windows/grouping.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "kernels/base/teams.h"
#include "tests/kernels/graph/window_plans.h"
#include "tests/support/run_plan.h"
#include "tests/support/tensors.h"

namespace cuboid::testing {
namespace {

TEST(Grouping, SuitsTheThreadsThePassesAndTheNodes) {
  EXPECT_EQ(ChooseGrouping(4, 1000, 1, 99).groups, 1);
  EXPECT_EQ(ChooseGrouping(64, 1, 2, 99).groups, 1);
  EXPECT_EQ(ChooseGrouping(64, 3, 1, 99).groups, 3);
  EXPECT_EQ(ChooseGrouping(64, 1000, 1, 2).groups, 2);
  const Grouping sockets = ChooseGrouping(64, 1000, 2, 7);
  EXPECT_EQ(sockets.nodes, 2);
  EXPECT_TRUE(sockets.groups == 4 || sockets.groups == 6);
  EXPECT_EQ(ChooseGrouping(64, 1000, 8, 4).nodes, 1);
}

// Two networks with eight flips, on windows that are large enough for the pool to count them.
class WindowsInGroups : public ::testing::Test {
 protected:
  static constexpr int kThreads = 32;

  PlanPtr PlanFor(const PlanOptions& options, const std::vector<CpuList>& nodes = {}) const {
    return PlanWindows(volume_.spec(), windows_, networks_, options, false, nodes);
  }
  int64_t Memory(int64_t budget, const std::vector<CpuList>& nodes = {}) const {
    return PlanFor({Transfer::kWhole, kThreads, budget}, nodes)->info().memory_bytes;
  }

  struct Watched {
    Tensor output;
    Profile profile;
    int64_t most_lent = 0;
    int64_t nanoseconds = 0;
  };
  Watched Watch(const Plan& plan, int threads) const {
    Watched run = {Tensor(plan.info().outputs[0].spec)};
    BufferPool buffers(0);
    WeightCache weights(0);
    const auto start = Profile::Clock::now();
    const auto execution = plan.Start(
        {&buffers, &weights, {volume_.data()}, {run.output.data()}, nullptr, &run.profile});
    HoldTeam(threads, [&] {
      while (execution->Step({threads}) == Execution::State::kRunning) {
        run.most_lent = std::max(run.most_lent, buffers.lent_bytes());
      }
    });
    run.nanoseconds = std::chrono::nanoseconds(Profile::Clock::now() - start).count();
    EXPECT_EQ(execution->progress(), (Progress{64, 64}));
    return run;
  }

  static const NodeProfile* Row(const Profile& profile, const auto& matches) {
    const auto row = std::ranges::find_if(profile.nodes(), matches, &NodeProfile::label);
    return row == profile.nodes().end() ? nullptr : &*row;
  }

  Random random_{9};
  const Tensor volume_ = RandomTensor(random_, {DataType::kFp32, {1, 1, 20, 32, 40}});
  SlidingWindowOptions windows_ = {{16, 32, 32}, 0.25, Blend::kGaussian, Rule::kNnunet, {0, 1, 2}};
  const NetworkBuilder networks_ =
      Networks(Machine::Host(), {Filter(random_, 1, 16), Filter(random_, 1, 16)});
};

TEST_F(WindowsInGroups, KeepToTheBudgetAndToTheirBits) {
  const Watched alone = Watch(*PlanFor({}), 1);
  const int64_t ample = Memory(kMaxSize);
  int64_t lent_before = kMaxSize;
  for (const int64_t budget : {ample, ample - 1}) {
    const PlanPtr plan = PlanFor({Transfer::kWhole, kThreads, budget});
    const Watched run = Watch(*plan, kThreads);
    EXPECT_LE(plan->info().memory_bytes, budget);
    EXPECT_LE(run.most_lent, plan->info().memory_bytes);
    // Fewer groups than before, but more than one.
    EXPECT_LT(run.most_lent, std::exchange(lent_before, run.most_lent));
    EXPECT_GT(run.most_lent, alone.most_lent + (int64_t{1} << 20));
    EXPECT_TRUE(SameBits(run.output, alone.output));
  }
  // A smaller team than was planned for takes the groups in turn.
  EXPECT_TRUE(SameBits(Watch(*PlanFor({.threads = kThreads}), 3).output, alone.output));
}

TEST_F(WindowsInGroups, KeepTheBitsOfHalfSums) {
  windows_.half_sums = true;
  EXPECT_TRUE(SameBits(Watch(*PlanFor({.threads = 24}), 24).output, Watch(*PlanFor({}), 1).output));
}

TEST_F(WindowsInGroups, AreGivenUpBeforeTheFreeOrderOfChunks) {
  const auto plan = [&](int64_t budget) {
    return PlanWindows({DataType::kFp32, {1, 1, 2000, 32, 40}}, windows_, networks_,
                       {Transfer::kAnyOrder, kThreads, budget});
  };
  const int64_t budget = plan(kMaxSize)->info().memory_bytes - 1;
  const PlanPtr tight = plan(budget);
  EXPECT_LE(tight->info().memory_bytes, budget);
  EXPECT_FALSE(tight->info().order_required);
}

TEST_F(WindowsInGroups, CopyTheirWeightsToEachNodeWhereMemoryAllows) {
  const CpuList cpus = AllowedCpus();
  const std::vector<CpuList> nodes = {{cpus.front()}, {cpus.back()}};
  const Watched alone = Watch(*PlanFor({}), 1);
  const int64_t ample = Memory(kMaxSize, nodes);
  for (const int64_t budget : {ample, ample - 1}) {
    const Watched run = Watch(*PlanFor({Transfer::kWhole, kThreads, budget}, nodes), kThreads);
    const auto is_copy = [](const NodeLabel& label) { return label.algorithm == "copy to nodes"; };
    EXPECT_EQ(Row(run.profile, is_copy) != nullptr, budget == ample);
    EXPECT_TRUE(SameBits(run.output, alone.output));
  }
  EXPECT_EQ(AllowedCpus(), cpus);
}

TEST_F(WindowsInGroups, ProfileAllTheirWorkOnOneTimeline) {
  const Watched run = Watch(*PlanFor({.threads = kThreads}), kThreads);
  const NodeProfile* conv =
      Row(run.profile, [](const NodeLabel& label) { return label.kind == "Conv"; });
  ASSERT_NE(conv, nullptr);
  EXPECT_DOUBLE_EQ(conv->flops, 64 * 2.0 * (16 * 32 * 32) * 8 * 16);
  std::vector<std::pair<int64_t, int64_t>> steps;
  for (const NodeProfile& node : run.profile.nodes()) {
    for (size_t i = 0; i < node.step_start_ns.size(); ++i) {
      steps.emplace_back(node.step_start_ns[i], node.step_duration_ns[i]);
    }
  }
  std::ranges::sort(steps);
  int64_t end = 0;
  for (const auto& [start, duration] : steps) {
    ASSERT_GE(start, end);
    end = start + duration;
  }
  EXPECT_LE(end, run.nanoseconds);
}

}  // namespace
}  // namespace cuboid::testing
