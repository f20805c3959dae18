#include "kernels/ops/conv/conv.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/base/status.h"
#include "kernels/ops/conv/conv_fp64.h"
#include "kernels/ops/conv/depth_winograd.h"
#include "kernels/ops/conv/depthwise.h"
#include "kernels/ops/conv/direct.h"
#include "kernels/ops/conv/int16_direct.h"
#include "kernels/ops/conv/narrow.h"
#include "kernels/ops/conv/tapwise.h"
#include "kernels/ops/conv/winograd.h"
#include "kernels/ops/conv/winograd_choice.h"
#include "kernels/ops/stencil/stencil_operator.h"

namespace cuboid {
namespace {

ConvProblem ProblemOf(const op::Conv& conv, const Target& target, Specs inputs) {
  ConvProblem problem = ConvProblem::Check(inputs[0], inputs[1], conv.options);
  problem.precision = target.precision;
  problem.input_slope = conv.input_slope;
  return problem;
}

struct Offer {
  std::optional<double> cost;
  std::function<OperatorPtr(const Machine&, const ConvProblem&)> plan;
  bool is_winograd = false;
};

Offer Cheapest(const Target& target, const ConvProblem& problem, const ConvOptions& options) {
  if (problem.IsDepthwise()) return {0, PlanDepthwise};
  const Machine& machine = target.machine;
  std::vector<Offer> offers;
  if (options.algorithm == ConvOptions::Algorithm::kAuto && !target.direct_convolution) {
    if (const std::optional<WinogradChoice> tile = ChooseTile(machine, problem)) {
      const auto plan = [choice = *tile](const Machine& on, const ConvProblem& what) {
        return PlanWinograd(on, what, choice.shape, choice.products);
      };
      offers.push_back({tile->cost, plan, /*is_winograd=*/true});
    }
    offers.push_back({DepthWinogradCost(machine, problem), PlanDepthWinograd});
  }
  offers.push_back({Int16DirectCost(machine, problem), PlanInt16Direct});
  offers.push_back({NarrowCost(machine, problem), PlanNarrow});
  // Where both apply, the plain algorithm's cost leaves out its waiting for the filter.
  const std::optional<double> tapwise = TapwiseCost(machine, problem);
  offers.push_back(tapwise ? Offer{tapwise, PlanTapwise}
                           : Offer{DirectCost(machine, problem), PlanDirect});
  std::erase_if(offers, [](const Offer& offer) { return !offer.cost; });
  return std::ranges::min(offers, {}, &Offer::cost);
}

}  // namespace

TensorSpec op::Conv::Output(Specs inputs) const {
  const DataType type = inputs[0].type;
  Require((type == DataType::kFp32 || type == DataType::kFp64) && inputs[1].type == type,
          "the input and the filter must both be FP32 or FP64, but are ", type, " and ",
          inputs[1].type);
  return ConvProblem::Check(inputs[0], inputs[1], options).Output();
}

double op::Conv::Flops(Specs inputs) const {
  const ConvProblem problem = ConvProblem::Check(inputs[0], inputs[1], options);
  return 2 * static_cast<double>(problem.Output().elements()) * problem.TapsPerOutput() *
         static_cast<double>(problem.inputs);
}

std::optional<AxisSource> op::Conv::Source(int axis, Specs inputs) const {
  return StencilSource(ConvProblem::Check(inputs[0], inputs[1], options).geometry, axis);
}

bool op::Conv::CanNormalise(const Target& target, Specs inputs) const {
  // A layer that is mostly weights must stay free to take a lighter algorithm than Winograd's.
  constexpr int64_t kFilterGrowth = 8;
  if (inputs[0].type != DataType::kFp32 || inputs[0].bytes() / kFilterGrowth < inputs[1].bytes()) {
    return false;
  }
  return Cheapest(target, ProblemOf(*this, target, inputs), options).is_winograd;
}

OperatorPtr op::Conv::Choose(const Target& target, Specs inputs) const {
  const ConvProblem problem = ProblemOf(*this, target, inputs);
  if (problem.type == DataType::kFp64) return PlanConvFp64(target.machine, problem, fp64_relu);
  return Cheapest(target, problem, options).plan(target.machine, problem);
}

}  // namespace cuboid
