// The 16-bit integer products of precision=fast, against the reference loops.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "kernels/ops/conv/int16_direct.h"
#include "kernels/ops/conv/winograd.h"
#include "tests/kernels/ops/conv_cases.h"

namespace cuboid::testing {
namespace {

// The promise is 1e-2 for a whole network, so one layer must do better.
constexpr double kDirectTolerance = 1e-3;
constexpr double kWinogradTolerance = 3e-3;

// AVX2 computes the same integers in two instructions as VNNI does in one.
class Int16 : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const Isa isa : SupportedIsas()) {
      if (Machine::Host(isa).has_int16_products) machines_.push_back(Machine::Host(isa));
    }
    if (machines_.empty()) GTEST_SKIP() << "this processor has no integer kernels";
  }

  static ConvProblem Fast(const ConvCase& problem) {
    ConvProblem checked =
        ConvProblem::Check(problem.input.spec(), problem.filter.spec(), problem.options);
    checked.precision = Precision::kFast;
    return checked;
  }

  // Directly and in the largest tile, with caches so small that the filter is cut into parts too.
  void ExpectRightBothWays(const ConvCase& problem) const {
    const std::vector<double> expected = problem.Expected();
    const ConvProblem checked = Fast(problem);
    const std::vector<TileShape> tiles = PossibleTiles(checked, Products::kInt16);
    for (Machine machine : machines_) {
      for (const int threads : {1, 2}) {
        if (threads == 2) machine.l2_bytes = machine.l3_bytes = 1024;
        ExpectRightWith(problem, expected, machine.isa, threads, PlanInt16Direct(machine, checked),
                        kDirectTolerance);
        if (tiles.empty()) continue;
        ExpectRightWith(problem, expected, machine.isa, threads,
                        PlanWinograd(machine, checked, tiles[0], Products::kInt16),
                        kWinogradTolerance);
      }
    }
  }

  std::vector<Machine> machines_;
};

const ConvOptions kPadded = {{.padding = {.before = {1, 1, 1}, .after = {1, 1, 1}}}};

ConvCase PlainCase(Random& random, int64_t inputs = 40) {
  ConvCase problem =
      MakeCase(random, DataType::kFp32, {1, 5, 6, 9, inputs}, {3, 3, 3, inputs, 37}, kPadded);
  std::ranges::fill(problem.bias.values<float>(), 0);
  problem.relu = false;
  return problem;
}

TEST_F(Int16, MatchesTheReferenceInAnyGeometry) {
  Random random(1);
  for (int i = 0; i < 70; ++i) {
    const ConvCase shape = RandomCase(random, DataType::kFp32, i % 3 == 0);
    ConvOptions options = shape.options;
    options.groups = 1;
    Shape input = shape.input.spec().shape;
    Shape filter = shape.filter.spec().shape;
    input[4] = filter[3] = Between(random, 1, 36);
    filter[4] = Between(random, 1, 70);
    ConvCase problem = MakeCase(random, DataType::kFp32, input, filter, options);
    if (i % 2 == 0) {
      problem.input.values<float>()[Between(random, 0, ElementCount(input) - 1)] =
          i % 4 == 0 ? NAN : INFINITY;
    }
    ExpectRightBothWays(problem);
  }
}

TEST_F(Int16, EveryCountOfTilesMatchesTheReference) {
  Random random(2);
  for (int64_t tiles = 1; tiles <= 26; ++tiles) {
    ExpectRightBothWays(
        MakeCase(random, DataType::kFp32, {1, 1, 1, 4 * tiles + 2, 18}, {1, 1, 3, 18, 33}, {}));
  }
}

// A row that is parallel to a column gives the largest sum that there is.
TEST_F(Int16, SumsDoNotOverflow) {
  Random random(3);
  for (const int64_t inputs : {1, 2, 4, 5, 64, 1000, 16384}) {
    for (const float value : {-1000.0F, 3e7F}) {
      ConvCase problem =
          MakeCase(random, DataType::kFp32, {1, 1, 1, 3, inputs}, {1, 1, 1, inputs, 3}, {});
      std::ranges::fill(problem.input.values<float>(), value);
      std::ranges::fill(problem.filter.values<float>(), -0.7F);
      // Equal terms all round the same way.
      const double tolerance = std::sqrt(static_cast<double>(inputs)) * 3e-5;
      for (const Machine& machine : machines_) {
        ExpectRightWith(problem, problem.Expected(), machine.isa, 1,
                        PlanInt16Direct(machine, Fast(problem)), tolerance);
      }
    }
  }
}

TEST_F(Int16, TakesTinyAndHugeValues) {
  Random random(4);
  for (const float factor : {0.0F, 1e-26F, 1e-12F, 1e6F, 2e7F, 1e17F, 1e30F}) {
    ConvCase problem = PlainCase(random);
    for (float& value : problem.input.values<float>()) value *= factor;
    ExpectRightBothWays(problem);
  }
}

TEST_F(Int16, ALargeChannelLeavesTheOthersTheirBits) {
  Random random(5);
  ConvCase problem = PlainCase(random);
  const std::span<float> input = problem.input.values<float>();
  const std::span<float> filter = problem.filter.values<float>();
  for (size_t i = 3; i < input.size(); i += 40) input[i] = input[i] * 300 - 1000;
  for (size_t i = 0; i < filter.size(); ++i) {
    const size_t channel = i / 37 % 40;
    filter[i] *= channel == 3 ? 1e-3F : channel == 7 ? 0 : 1;
  }
  ExpectRightBothWays(problem);
}

TEST_F(Int16, AWeightThatIsNotFiniteReachesItsOwnOutputs) {
  Random random(6);
  ConvCase problem = PlainCase(random, 3);
  problem.filter.values<float>()[13 * 3 * 37 + 5] = NAN;
  ExpectRightBothWays(problem);
}

TEST_F(Int16, IsChosenOnlyWhenFastAndGivesEqualBitsForAnyTeam) {
  Random random(7);
  ConvOptions strided = kPadded;
  strided.stencil.strides = {2, 2, 2};
  for (const ConvCase& problem :
       {MakeCase(random, DataType::kFp32, {1, 12, 16, 20, 128}, {3, 3, 3, 128, 96}, kPadded),
        MakeCase(random, DataType::kFp32, {2, 9, 20, 30, 32}, {2, 2, 2, 32, 64}, strided)}) {
    for (const Machine& machine : machines_) {
      const std::array specs = {problem.input.spec(), problem.filter.spec()};
      const auto algorithm = [&](Precision precision) {
        return op::Conv{problem.options}
            .Choose({.machine = machine, .precision = precision}, specs)
            ->algorithm();
      };
      EXPECT_TRUE(algorithm(Precision::kFast).ends_with("INT16"));
      EXPECT_FALSE(algorithm(Precision::kExact).ends_with("INT16"));
      const Tensor alone = problem.Run(machine.isa, {}, Precision::kFast);
      EXPECT_TRUE(
          SameBits(alone, problem.Run(machine.isa, {Transfer::kInOrder, 5}, Precision::kFast)));
      EXPECT_LE(RelativeError(alone, ToDoubles(problem.Run(machine.isa))), kWinogradTolerance);
    }
  }
}

}  // namespace
}  // namespace cuboid::testing
