// Normalisations whose layer tallies the moments as it stores its results, against plain loops.
#include <gtest/gtest.h>

#include "kernels/graph/compile/compile_program.h"
#include "tests/kernels/graph/network.h"

namespace cuboid::testing {
namespace {

bool Tallies(const Graph& graph) {
  return std::ranges::any_of(CompileProgram(graph, graph.target(), {}).actions,
                             [](const Action& action) { return action.tallies.has_value(); });
}

// The layer's filter is scaled by `gain`, and its input by the reverse.
void ExpectNormalised(Isa isa, unsigned seed, int64_t inputs, float mean, float gain) {
  Network net(isa, seed);
  Random& random = net.random();
  Tensor input = RandomTensor(random, {kFp32,
                                       {2, Between(random, 7, 13), Between(random, 17, 23),
                                        Between(random, 17, 23), inputs}});
  for (float& value : input.values<float>()) value /= gain;
  const int64_t outputs = Between(random, 24, 50);
  const Network::Value filter = net.Constant({3, 3, 3, inputs, outputs}, gain);
  const Network::Value bias = net.Constant({outputs}, mean);
  const StencilOptions same = {.padding = {.before = {1, 1, 1}, .after = {1, 1, 1}}};
  Graph& graph = net.graph();
  const Network::Value layer = {
      AddConv(graph, graph.AddInput("x", input.spec()), filter.id, bias.id, {same}),
      reference::Conv(ToArray(input), filter.array, ToReference(same), 1)};
  // The reference leaves out the bias, which the normalisation takes away.
  const Network::Value y = net.Normalise(layer, outputs);
  graph.AddOutput("y", y.id);
  SCOPED_TRACE(StrCat(Name(isa), input.spec().shape, " to ", outputs));
  EXPECT_TRUE(Tallies(graph));
  const auto run = [&](const PlanOptions& options) {
    return std::move(RunPlan(*Compile(graph, options), options, {input.view()})[0]);
  };
  const Tensor got = run({});
  EXPECT_LE(RelativeError(got, y.array.values), kFp32Tolerance + mean * 1e-7);
  EXPECT_TRUE(SameBits(run({Transfer::kInOrder, 5}), got));
}

TEST(Tallies, LoseNothingToALargeMean) {
  for (unsigned seed = 0; const Isa isa : SupportedIsas()) {
    for (const int64_t inputs : {3, 17}) ExpectNormalised(isa, seed++, inputs, 1000, 1);
  }
}

// The transforms overflow, so the tiles are computed again.
TEST(Tallies, FollowTilesThatAreComputedDirectly) {
  for (unsigned seed = 0; const Isa isa : SupportedIsas()) {
    for (const int64_t inputs : {3, 17}) ExpectNormalised(isa, seed++, inputs, 1, 5e-39F);
  }
}

}  // namespace
}  // namespace cuboid::testing
