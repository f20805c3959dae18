// Compares skip_background with the same windows run in full, which sliding_window_test.cc compares
// with plain loops.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/base/teams.h"
#include "kernels/graph/windows/bounds.h"
#include "kernels/graph/windows/foreground.h"
#include "tests/kernels/graph/window_plans.h"
#include "tests/support/run_plan.h"

namespace cuboid::testing {
namespace {

// The scan's channels. The first network finds only seeds, and the second also the trails that lead
// away from them, so firmly that the average does too.
enum Channel { kOne, kNoise, kSeed, kTrail, kChannels };

constexpr float kSkippedBackground = 20;

NetworkBuilder SeedAndTrailNetworks(Random& random) {
  std::vector<ConstantPtr> filters;
  for (const float trail : {0.0F, 60.0F}) {
    auto filter =
        std::make_shared<Tensor>(RandomTensor(random, {DataType::kFp32, {2, 2, 2, kChannels, 2}}));
    const std::span<float> weights = filter->values<float>();
    // Only the noise is seen through all eight taps, which makes each window's scores its own.
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] *= i / 2 % kChannels == kNoise ? 0.1F : 0;
    weights[2 * kOne] = 8;
    weights[2 * kSeed + 1] = 30;
    weights[2 * kTrail + 1] = trail;
    filters.push_back(filter);
  }
  return Networks(Machine::Host(), filters);
}

class Scan {
 public:
  Scan(Random& random, int64_t batch, const Axes3& size)
      : bounds_(BoundsFrom([&](int a) {
          return Range{0, size[a]};
        })),
        tensor_(RandomTensor(random,
                             {DataType::kFp32, {batch, kChannels, size[0], size[1], size[2]}})) {
    for (int64_t entry = 0; entry < batch; ++entry) {
      ForEachIn(bounds_, [&](const Axes3& at) {
        At(entry, kOne, at) = 1;
        At(entry, kSeed, at) = At(entry, kTrail, at) = 0;
      });
    }
  }

  float& At(int64_t entry, Channel channel, const Axes3& at) {
    return tensor_
        .values<float>()[(entry * kChannels + channel) * CountIn(bounds_) + RankIn(bounds_, at)];
  }

  // A seed, and a trail from it that turns a few times. With `onwards` it never returns in depth.
  void AddTrail(Random& random, int64_t entry, bool onwards) {
    Axes3 at = AtRank(bounds_, Between(random, 0, CountIn(bounds_) - 1));
    // A faint one takes a second look.
    At(entry, kSeed, at) = Between(random, 0, 1) == 0 ? 1 : 0.3F;
    for (int64_t turns = Between(random, 0, 3); turns > 0; --turns) {
      const Axes3 step = {Between(random, onwards ? 0 : -1, 1), Between(random, -1, 1),
                          Between(random, -1, 1)};
      for (int64_t length = Between(random, 1, 25); length > 0; --length) {
        for (int a = 0; a < 3; ++a)
          at[a] = std::clamp<int64_t>(at[a] + step[a], 0, bounds_[a].end - 1);
        At(entry, kTrail, at) = 1;
      }
    }
  }

  const Tensor& tensor() const { return tensor_; }

 private:
  Bounds bounds_;
  Tensor tensor_;
};

Tensor Scores(const Scan& scan, const SlidingWindowOptions& windows, const NetworkBuilder& networks,
              const PlanOptions& options) {
  const PlanPtr plan = PlanWindows(scan.tensor().spec(), windows, networks, options);
  std::vector<Tensor> outputs;
  HoldTeam(options.threads, [&] { outputs = RunPlan(*plan, options, {scan.tensor().view()}); });
  return std::move(outputs[0]);
}

// Each voxel must have its usual scores, bit for bit, or be background in both. Gives how many are
// skipped.
int64_t ExpectUsualOrBackground(const Tensor& got, const Tensor& usual) {
  const Shape& shape = usual.spec().shape;
  const int64_t voxels = shape[2] * shape[3] * shape[4];
  int64_t skipped = 0;
  for (int64_t i = 0; i < shape[0] * voxels; ++i) {
    const auto scores = [&](const Tensor& tensor) {
      const float* first = tensor.values<float>().data() + i / voxels * 2 * voxels + i % voxels;
      return std::array{first[0], first[voxels]};
    };
    if (scores(got) == scores(usual)) continue;
    ++skipped;
    if (scores(got) != std::array{kSkippedBackground, -kSkippedBackground} ||
        scores(usual)[1] > scores(usual)[0]) {
      ADD_FAILURE() << "voxel " << i << " has " << scores(got)[0] << " and " << scores(got)[1]
                    << ", but usually " << scores(usual)[0] << " and " << scores(usual)[1];
      break;
    }
  }
  return skipped;
}

SlidingWindowOptions RandomWindows(Random& random, int trial) {
  const std::vector<std::vector<int>> kMirrors = {{0, 1, 2}, {}, {2}};
  return {.window = {trial % 7 == 0 ? 1 : Between(random, 4, 7), Between(random, 4, 8),
                     Between(random, 5, 9)},
          .overlap = std::array{0.0, 0.25, 0.5, 0.5, 0.6}[Between(random, 0, 4)],
          .blend = trial % 5 == 0 ? Blend::kConstant : Blend::kGaussian,
          .rule = trial % 4 == 0 ? Rule::kMonai : Rule::kNnunet,
          .mirror_axes = kMirrors[trial % 3],
          .half_sums = trial % 2 == 1};
}

SlidingWindowOptions Skipping(SlidingWindowOptions windows) {
  windows.skip_background = {Foreground::Rule::kArgMax};
  return windows;
}

TEST(SkipBackground, FollowsLabelsEveryWayAndKeepsTheirBits) {
  Random random(1);
  int64_t skipped = 0;
  int64_t voxels = 0;
  for (int trial = 0; trial < 36; ++trial) {
    const Axes3 size = {Between(random, 3, 26), Between(random, 3, 22), Between(random, 3, 26)};
    const int64_t batch = Between(random, 1, 2);
    Scan scan(random, batch, size);
    for (int64_t trails = Between(random, 0, 3); trails > 0; --trails) {
      scan.AddTrail(random, Between(random, 0, batch - 1), /*onwards=*/false);
    }
    SCOPED_TRACE(StrCat("trial ", trial, " of shape ", scan.tensor().spec().shape));
    const SlidingWindowOptions windows = RandomWindows(random, trial);
    const NetworkBuilder networks = SeedAndTrailNetworks(random);
    const Tensor got = Scores(scan, Skipping(windows), networks, {Transfer::kWhole});
    skipped += ExpectUsualOrBackground(got, Scores(scan, windows, networks, {Transfer::kWhole}));
    voxels += got.spec().elements() / 2;
    // So many threads form groups, which run looks and windows side by side.
    const PlanOptions streamed = {Transfer::kInOrder, trial % 5 < 2 ? 17 : 1};
    EXPECT_TRUE(SameBits(Scores(scan, Skipping(windows), networks, streamed), got));
  }
  EXPECT_GT(skipped, voxels / 2);
}

TEST(SkipBackground, StreamsADeepVolumeInTheLeastMemory) {
  Random random(2);
  for (int trial = 0; trial < 12; ++trial) {
    SCOPED_TRACE(StrCat("trial ", trial));
    Scan scan(random, 2, {Between(random, 90, 130), 14, 15});
    for (int trail = 0; trail < 4; ++trail) scan.AddTrail(random, trail % 2, /*onwards=*/true);
    const SlidingWindowOptions windows = RandomWindows(random, trial);
    const NetworkBuilder networks = SeedAndTrailNetworks(random);
    const PlanOptions least = {Transfer::kInOrder, 1, /*memory_budget=*/0};
    EXPECT_GT(ExpectUsualOrBackground(Scores(scan, Skipping(windows), networks, least),
                                      Scores(scan, windows, networks, least)),
              0);
  }
}

TEST(SkipBackground, KeepsTheBitsOfCompensatedSums) {
  Random random(3);
  Scan scan(random, 1, {30, 12, 12});
  scan.At(0, kSeed, {24, 5, 5}) = 1;
  for (int64_t z = 17; z < 24; ++z) scan.At(0, kTrail, {z, 5, 5}) = 1;
  const SlidingWindowOptions windows = {{6, 6, 6}, 0.9, Blend::kGaussian};
  const NetworkBuilder networks = SeedAndTrailNetworks(random);
  EXPECT_GT(ExpectUsualOrBackground(Scores(scan, Skipping(windows), networks, {}),
                                    Scores(scan, windows, networks, {})),
            0);
}

TEST(SkipBackground, HoldsLittleMoreThanUsualHoweverDeepTheVolume) {
  Random random(4);
  const SlidingWindowOptions windows = {{64, 64, 64}, 0.5, Blend::kGaussian, Rule::kNnunet};
  const NetworkBuilder networks = SeedAndTrailNetworks(random);
  const auto bytes = [&](const SlidingWindowOptions& options, int64_t budget) {
    const TensorSpec volume = {DataType::kFp32, {1, kChannels, 20000, 256, 256}};
    return PlanWindows(volume, options, networks, {Transfer::kInOrder, 1, budget})
        ->info()
        .memory_bytes;
  };
  const int64_t usual = bytes(windows, kMaxSize);
  EXPECT_LT(bytes(Skipping(windows), kMaxSize), 4 * usual + (int64_t{256} << 20));
  EXPECT_LE(bytes(Skipping(windows), 4 * usual), 4 * usual);
}

TEST(SkipBackground, GoesByTheProbabilityOfWhatIsWanted) {
  using enum Foreground::Rule;
  const auto finds = [](const Foreground& foreground, std::vector<float> scores) {
    return ForegroundTest(foreground, std::ssize(scores), 0.02F).FindsAny(scores.data(), 1);
  };
  // Each class has 1.3%, and together they pass 2%.
  EXPECT_TRUE(finds({kArgMax}, {4.3, 0, 0}));
  EXPECT_FALSE(finds({kArgMax, 0, Shape{2}}, {4.3, 0, 0}));
  EXPECT_FALSE(finds({kArgMax, 0, Shape{2, 7}}, {0, 9, 1}));
  EXPECT_FALSE(finds({kArgMax}, {-1, -9, -9}));
  EXPECT_TRUE(finds({kUnknown}, {-1, -9, -9}));
  EXPECT_TRUE(finds({kArgMax}, {9, NAN, 0}));
  EXPECT_TRUE(finds({kThreshold}, {-3.8, -9}));
  EXPECT_FALSE(finds({kThreshold}, {-4, -9}));
  EXPECT_TRUE(finds({kThreshold, -2}, {-4, -9}));
  EXPECT_TRUE(finds({.rule = kArgMax, .are_probabilities = true}, {0.97, 0.03}));
  EXPECT_FALSE(finds({.rule = kArgMax, .are_probabilities = true}, {0.99, 0.01}));
  EXPECT_TRUE(finds({kThreshold, 0.5, std::nullopt, true}, {0.03}));
  EXPECT_FALSE(finds({kThreshold, 0.5, std::nullopt, true}, {0.01}));
}

TEST(SkipBackground, JudgesASumOfPassesByItsMean) {
  using enum Foreground::Rule;
  Random random(5);
  for (const Foreground& foreground :
       {Foreground{kArgMax}, Foreground{kThreshold, 1}, Foreground{kArgMax, 0, std::nullopt, true},
        Foreground{kThreshold, 0.5, std::nullopt, true}}) {
    const ForegroundTest of_one(foreground, 3, 0.2F);
    const ForegroundTest of_eight(foreground, 3, 0.2F, 8);
    int found = 0;
    for (int trial = 0; trial < 300; ++trial) {
      std::array<float, 3> mean = {};
      std::array<float, 3> sum = {};
      for (size_t c = 0; c < 3; ++c) {
        const auto logit = static_cast<float>(Between(random, -40, 10)) / 10;
        mean[c] = foreground.are_probabilities ? std::exp(logit - 1) : logit;
        sum[c] = 8 * mean[c];
      }
      found += of_one.FindsAny(mean.data(), 1) ? 1 : 0;
      EXPECT_EQ(of_eight.FindsAny(sum.data(), 1), of_one.FindsAny(mean.data(), 1));
    }
    EXPECT_GT(found, 10);
    EXPECT_LT(found, 290);
  }
}

}  // namespace
}  // namespace cuboid::testing
