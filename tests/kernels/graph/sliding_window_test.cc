#include "kernels/graph/windows/sliding_window.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "kernels/base/status.h"
#include "kernels/graph/layers.h"
#include "kernels/graph/windows/tiling.h"
#include "tests/reference/rearrange.h"
#include "tests/reference/sliding.h"
#include "tests/support/run_plan.h"
#include "tests/support/tensors.h"

namespace cuboid::testing {
namespace {

using Blend = SlidingWindowOptions::Blend;
using Rule = SlidingWindowOptions::Rule;

const AxisOrder kToLast = {0, 2, 3, 4, 1};

// A lopsided convolution, so that a wrong flip or a wrong edge shows. Its outputs are copies.
WindowGraphBuilder Network(const Machine& machine, const ConstantPtr& filter, int outputs = 1) {
  return [=](const TensorSpec& window) {
    Graph graph(machine);
    const ValueId input = graph.AddInput("x", window, kToLast, Permute(window.shape, kToLast));
    for (int i = 0; i < outputs; ++i) {
      const ValueId scores = AddConv(graph, input, graph.AddConstant(filter), {},
                                     {.stencil = {.padding = {Padding::Kind::kSame}}});
      graph.AddOutput(StrCat("y", i), scores,
                      Permute(graph.spec(scores).shape, InverseOrder(kToLast)), kToLast);
    }
    return graph;
  };
}

ConstantPtr Filter(Random& random, int64_t channels, int64_t classes) {
  return std::make_shared<Tensor>(
      RandomTensor(random, {DataType::kFp32, {2, 2, 2, channels, classes}}));
}

reference::Array5 Expected(const Tensor& volume, const Tensor& filter,
                           const SlidingWindowOptions& options) {
  const Tensor last = reference::Transpose(volume, kToLast);
  return reference::SlideWindows(
      {last.spec().shape, ToDoubles(last)},
      {options.window, options.overlap, options.blend == Blend::kGaussian,
       options.rule == Rule::kNnunet, options.mirror},
      [&](const reference::Array5& window) {
        return reference::Conv(window, {filter.spec().shape, ToDoubles(filter)},
                               {.after = {1, 1, 1}}, 1);
      });
}

// Each label must name a class whose score is the best, within rounding.
void ExpectLabels(const Tensor& labels, const reference::Array5& scores) {
  const int64_t classes = scores.shape.back();
  ASSERT_EQ(labels.spec().type, classes > 256 ? DataType::kUint16 : DataType::kUint8);
  ASSERT_EQ(labels.spec().shape,
            (Shape{scores.shape[0], 1, scores.shape[1], scores.shape[2], scores.shape[3]}));
  const double* voxel = scores.values.data();
  for (const double label : ToDoubles(labels)) {
    ASSERT_LT(label, classes);
    ASSERT_GT(voxel[static_cast<int64_t>(label)], *std::max_element(voxel, voxel + classes) - 1e-4);
    voxel += classes;
  }
}

void ExpectWindows(Random& random, const Shape& shape, int64_t classes,
                   SlidingWindowOptions windows) {
  const Tensor volume = RandomTensor(random, {DataType::kFp32, shape});
  const ConstantPtr filter = Filter(random, shape[1], classes);
  const reference::Array5 expected = Expected(volume, *filter, windows);
  const std::vector<Isa> isas = SupportedIsas();
  const WindowGraphBuilder network = Network(Machine::Host(isas[random() % isas.size()]), filter,
                                             static_cast<int>(Between(random, 1, 2)));
  const auto run = [&](const PlanOptions& options) {
    return RunPlan(*PlanSlidingWindows(volume.spec(), windows, network, options), options,
                   {volume.view()});
  };
  for (const bool argmax : {false, true}) {
    windows.argmax = argmax;
    const std::vector<Tensor> whole = run({Transfer::kWhole});
    for (const Tensor& output : whole) {
      if (argmax) {
        ExpectLabels(output, expected);
      } else {
        EXPECT_LE(RelativeError(reference::Transpose(output, kToLast), expected.values), 2e-5);
      }
    }
    EXPECT_TRUE(SameBits(run({Transfer::kAnyOrder}).back(), whole.back()));
    EXPECT_TRUE(SameBits(run({Transfer::kInOrder}).back(), whole.back()));
  }
}

Shape Starts(int64_t length, int64_t window, double overlap, Rule rule) {
  const AxisTiling tiling(length, {.window = {window, 1, 1}, .overlap = overlap, .rule = rule}, 0);
  Shape starts;
  for (int64_t i = 0; i < tiling.count(); ++i) starts.push_back(tiling.Start(i));
  return starts;
}

TEST(SlidingWindows, StartWhereMonaiAndNnunetPutThem) {
  EXPECT_EQ(Starts(110, 64, 0.5, Rule::kNnunet), (Shape{0, 23, 46}));
  EXPECT_EQ(Starts(110, 64, 0.5, Rule::kMonai), (Shape{0, 32, 46}));
  // Halves go to the even neighbour: 2.5 down, and 3.5 up.
  EXPECT_EQ(Starts(13, 8, 0.5, Rule::kNnunet), (Shape{0, 2, 5}));
  EXPECT_EQ(Starts(15, 8, 0.5, Rule::kNnunet), (Shape{0, 4, 7}));
  // 10 * (1 - 0.8) is a little under 2 in double precision.
  EXPECT_EQ(Starts(13, 10, 0.8, Rule::kMonai), (Shape{0, 1, 2, 3}));
  EXPECT_EQ(Starts(5, 8, 0.25, Rule::kMonai), (Shape{-1}));
}

TEST(SlidingWindows, MatchPlainLoopsInEveryTransfer) {
  Random random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const auto between = [&](int64_t low, int64_t high) { return Between(random, low, high); };
    const Shape shape = {between(1, 2), between(1, 3), between(1, 11), between(1, 8),
                         between(1, 12)};
    SCOPED_TRACE(StrCat("trial ", trial, " of shape ", shape));
    ExpectWindows(random, shape, between(1, 5),
                  {.window = {between(3, 6), between(4, 6), between(5, 9)},
                   .overlap = std::array{0.0, 0.25, 0.5, 0.6}[between(0, 3)],
                   .blend = trial % 2 == 0 ? Blend::kGaussian : Blend::kConstant,
                   .rule = trial / 2 % 2 == 0 ? Rule::kMonai : Rule::kNnunet,
                   .mirror = trial % 5 == 0});
  }
}

TEST(SlidingWindows, LabelManyClassesAndEmptyBatches) {
  Random random(2);
  ExpectWindows(random, {1, 1, 5, 4, 4}, 300, {.window = {4, 4, 4}});
  ExpectWindows(random, {0, 1, 5, 4, 4}, 2, {.window = {4, 4, 4}});
}

TEST(SlidingWindows, WrapAroundTheInputRing) {
  Random random(3);
  // Planes of a quarter of a chunk, so the ring holds 7 of the 22.
  const Tensor volume = RandomTensor(random, {DataType::kFp32, {2, 2, 11, 30, 1100}});
  const SlidingWindowOptions windows = {{3, 32, 600}, 0.3, Blend::kGaussian};
  const ConstantPtr filter = Filter(random, 2, 2);
  const PlanOptions options = {Transfer::kInOrder};
  const PlanPtr plan =
      PlanSlidingWindows(volume.spec(), windows, Network(Machine::Host(), filter), options);
  EXPECT_TRUE(plan->info().order_required);
  EXPECT_LE(
      RelativeError(reference::Transpose(RunPlan(*plan, options, {volume.view()})[0], kToLast),
                    Expected(volume, *filter, windows).values),
      2e-5);
}

TEST(SlidingWindows, GiveEqualBitsForAnyTeam) {
  Random random(5);
  const Tensor volume = RandomTensor(random, {DataType::kFp32, {1, 1, 20, 32, 40}});
  const WindowGraphBuilder network = Network(Machine::Host(), Filter(random, 1, 7));
  const auto run = [&](int threads) {
    const PlanOptions options = {.threads = threads};
    const PlanPtr plan =
        PlanSlidingWindows(volume.spec(), {{16, 32, 32}, 0.25, Blend::kGaussian}, network, options);
    return RunPlan(*plan, options, {volume.view()});
  };
  const std::vector<Tensor> alone = run(1);
  EXPECT_TRUE(SameBits(run(2)[0], alone[0]));
  EXPECT_TRUE(SameBits(run(5)[0], alone[0]));
}

TEST(SlidingWindows, NeedMemoryForTheCrossSectionOnly) {
  Random random(4);
  const WindowGraphBuilder network = Network(Machine::Host(), Filter(random, 1, 14));
  const auto memory = [&](int64_t depth, Transfer transfer) {
    return PlanSlidingWindows({DataType::kFp32, {1, 1, depth, 256, 256}},
                              {.window = {32, 64, 64}, .argmax = true}, network,
                              {transfer, 2, int64_t{256} << 20})
        ->info()
        .memory_bytes;
  };
  for (const Transfer transfer : {Transfer::kWhole, Transfer::kAnyOrder, Transfer::kInOrder}) {
    EXPECT_EQ(memory(1000, transfer), memory(100'000'000, transfer));
    EXPECT_LE(memory(1000, transfer), int64_t{160} << 20);
  }
}

TEST(SlidingWindows, NameWhatTheyRefuse) {
  const auto refusal = [](const TensorSpec& volume, const SlidingWindowOptions& windows) {
    const auto halving = [](const TensorSpec& window) {
      Graph graph(Machine::Host());
      graph.AddOutput("small", AddPool(graph, graph.AddInput("x", window), {.size = {1, 2, 2}}));
      return graph;
    };
    try {
      PlanSlidingWindows(volume, windows, halving, {});
    } catch (const Error& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  const TensorSpec volume = {DataType::kFp32, {1, 1, 8, 8, 8}};
  EXPECT_TRUE(refusal(volume, {{4, 0, 4}}).starts_with("window [4,0,4]"));
  EXPECT_TRUE(refusal(volume, {{4, 4, 4}, 1}).starts_with("overlap is 1"));
  EXPECT_TRUE(refusal(volume, {{4, 4, 4}, std::nan("")}).starts_with("overlap"));
  EXPECT_TRUE(refusal({DataType::kFp32, {1, 8, 8, 8}}, {{4, 4, 4}}).ends_with("FP32[1,8,8,8]"));
  EXPECT_TRUE(refusal(volume, {{4, 4, 4}}).ends_with("'small' is FP32[1,1,3,3,4]"));
}

}  // namespace
}  // namespace cuboid::testing
