// Seeded convolutions, their right results, and a way to run one algorithm on them.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>

#include "kernels/base/text.h"
#include "kernels/graph/describe/layers.h"
#include "tests/kernels/ops/stencil_cases.h"

namespace cuboid::testing {

struct ConvCase {
  Tensor input;
  Tensor filter;
  Tensor bias;
  ConvOptions options;
  bool relu;

  Tensor Run(Isa isa, const PlanOptions& plan = {}, Precision precision = Precision::kExact) const {
    return RunGraph(isa, plan, {&input, &filter, &bias}, [&](Graph& graph, const auto& in) {
      graph.UsePrecision(precision);
      return AddConv(graph, in[0], in[1], in[2], options, relu);
    });
  }

  std::vector<double> Expected() const {
    const reference::Stencil stencil = ToReference(options.stencil);
    std::vector<double> values =
        (options.stencil.transposed
             ? reference::ConvTranspose(ToArray(input), ToArray(filter), stencil, options.groups,
                                        options.stencil.output_padding)
             : reference::Conv(ToArray(input), ToArray(filter), stencil, options.groups))
            .values;
    const std::vector<double> shift = ToDoubles(bias);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] += shift[i % shift.size()];
      if (relu && values[i] < 0) values[i] = 0;
    }
    return values;
  }
};

inline ConvCase MakeCase(Random& random, DataType type, const Shape& input, const Shape& filter,
                         const ConvOptions& options) {
  return {RandomTensor(random, {type, input}), RandomTensor(random, {type, filter}),
          RandomTensor(random, {type, {filter[4]}}), options, Between(random, 0, 1) == 1};
}

inline ConvCase RandomCase(Random& random, DataType type, bool transposed) {
  const Axes3 taps = RandomAxes(random, 1, 4);
  ConvOptions options;
  StencilOptions& stencil = options.stencil;
  stencil.transposed = transposed;
  if (Between(random, 0, 2) > 0) stencil.strides = RandomAxes(random, 1, 3);
  if (Between(random, 0, 1) > 0) stencil.dilations = RandomAxes(random, 1, 3);
  Shape input = {Between(random, 1, 2), 0, 0, 0, 0};
  for (size_t i = 0; i < 3; ++i) {
    const int64_t span = (taps[i] - 1) * stencil.dilations[i] + 1;
    const int64_t most_padding = transposed ? (span - 1) / 2 : span;
    stencil.padding.before[i] = Between(random, transposed ? -1 : 0, most_padding);
    stencil.padding.after[i] = Between(random, 0, most_padding);
    const int64_t least = span - stencil.padding.before[i] - stencil.padding.after[i];
    input[i + 1] = (transposed ? 1 : std::max<int64_t>(least, 1)) + Between(random, 0, i + 2);
    if (transposed) stencil.output_padding[i] = Between(random, 0, stencil.strides[i] - 1);
  }
  int64_t inputs = Between(random, 1, 9);
  int64_t outputs = Between(random, 1, Between(random, 0, 1) > 0 ? 6 : 90);
  if (Between(random, 0, 3) == 0) {
    options.groups = Between(random, 2, Between(random, 0, 1) > 0 ? 12 : 70);
    input[3] += 18;
    inputs = outputs = 1;
  } else if (Between(random, 0, 2) == 0) {
    options.groups = Between(random, 2, 3);
  }
  input[4] = inputs * options.groups;
  return MakeCase(random, type, input,
                  {taps[0], taps[1], taps[2], inputs, outputs * options.groups}, options);
}

inline void ExpectRightOnEveryIsa(const ConvCase& problem, double tolerance) {
  const std::vector<double> expected = problem.Expected();
  for (const Isa isa : SupportedIsas()) {
    EXPECT_LE(RelativeError(problem.Run(isa), expected), tolerance)
        << Name(isa) << StrCat(problem.input.spec().shape, problem.filter.spec().shape);
  }
}

// Added up, they must be each channel's sum and sum of squares over the whole output.
inline void ExpectTalliesOf(const Tensor& output, const Tensor& tallies, int64_t plane_step) {
  const Shape& shape = tallies.spec().shape;
  const int64_t channels = shape[4];
  std::vector<double> totals(2 * channels);
  std::vector<double> expected = totals;
  for (int64_t i = 0; const double value : tallies.values<double>()) {
    const int64_t z = i / (shape[2] * 2 * channels) % shape[1];
    totals[i++ % (2 * channels)] += z % plane_step == 0 ? value : 0;
  }
  for (int64_t i = 0; const double value : output.values<float>()) {
    expected[i % channels] += value;
    expected[channels + i++ % channels] += value * value;
  }
  for (int64_t i = 0; i < 2 * channels; ++i) {
    const double squares = expected[channels + i % channels];
    // The squares are summed in FP32.
    const bool may_overflow = !(squares < 1e38);
    if (may_overflow && !std::isfinite(totals[channels + i % channels])) continue;
    EXPECT_NEAR(totals[i], expected[i], 1e-5 * (1 + squares));
  }
}

// Runs one algorithm, whether or not the planner would pick it.
inline void ExpectRightWith(const ConvCase& problem, const std::vector<double>& expected, Isa isa,
                            int threads, const OperatorPtr& op, double tolerance = kFp32Tolerance) {
  const Team team = {threads};
  const Buffer scratch(op->ScratchBytes(threads));
  const Buffer packed(op->packing().value().bytes);
  op->Pack(team, problem.filter.data(), packed.data());
  Tensor output(op->output());
  std::memset(output.data(), 0xff, output.spec().bytes());
  const std::array inputs = {DensePlanes(problem.input), DensePlanes(problem.filter)};
  RunArguments arguments = {.team = team,
                            .inputs = inputs,
                            .output = DensePlanes(output),
                            .scratch = scratch.data(),
                            .packed_weights = packed.data(),
                            .epilogue = {.shift = DensePlanes(problem.bias),
                                         .activation = {problem.relu ? Activation::Kind::kRelu
                                                                     : Activation::Kind::kNone}}};
  const Shape& shape = output.spec().shape;
  const TallyLayout layout = op->tally_layout().value_or(TallyLayout{});
  Tensor tallies({DataType::kFp64, {shape[0], shape[1], layout.count, 2, shape[4]}});
  std::ranges::fill(tallies.values<double>(), 1e9);
  if (layout.count > 0 && !problem.relu) arguments.tallies = DensePlanes(tallies);
  while (arguments.planes.end < PlaneCount(output.spec().shape)) {
    arguments.planes = {arguments.planes.end, op->SlabEnd(arguments.planes.end, 8)};
    op->Run(arguments);
  }
  if (arguments.tallies) ExpectTalliesOf(output, tallies, layout.plane_step);
  EXPECT_LE(RelativeError(output, expected), tolerance)
      << Name(isa) << StrCat(problem.input.spec().shape, problem.filter.spec().shape);
}

}  // namespace cuboid::testing
