#include "kernels/ops/conv/conv.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/ops/conv/depthwise.h"
#include "kernels/ops/conv/direct.h"
#include "kernels/ops/conv/narrow.h"
#include "kernels/ops/conv/winograd.h"
#include "kernels/ops/conv/winograd_choice.h"

namespace cuboid {

OperatorPtr PlanConv(const Machine& machine, const TensorSpec& input, const TensorSpec& filter,
                     const ConvOptions& options) {
  Require(input.type == DataType::kFp32 && filter.type == DataType::kFp32,
          "the input and the filter must be FP32, but are ", input.type, " and ", filter.type);
  const ConvProblem problem = ConvProblem::Check(input, filter, options);
  if (problem.groups > 1 && problem.inputs == 1 && problem.outputs == 1) {
    return PlanDepthwise(machine, problem);
  }
  const double direct = DirectCost(machine, problem);
  const double narrow = NarrowCost(machine, problem).value_or(direct);
  if (options.algorithm == ConvOptions::Algorithm::kAuto) {
    const std::optional<WinogradChoice> winograd = ChooseTile(machine, problem);
    if (winograd && winograd->cost < std::min(direct, narrow)) {
      return PlanWinograd(machine, problem, winograd->shape);
    }
  }
  return narrow < direct ? PlanNarrow(machine, problem) : PlanDirect(machine, problem);
}

}  // namespace cuboid
