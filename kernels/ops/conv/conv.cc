#include "kernels/ops/conv/conv.h"

#include <algorithm>
#include <limits>

#include "kernels/base/status.h"
#include "kernels/ops/conv/depth_winograd.h"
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
  constexpr double kNever = std::numeric_limits<double>::infinity();
  const bool may_transform = options.algorithm == ConvOptions::Algorithm::kAuto;
  const std::optional<WinogradChoice> tile =
      may_transform ? ChooseTile(machine, problem) : std::nullopt;
  const double direct = DirectCost(machine, problem);
  const double narrow = NarrowCost(machine, problem).value_or(kNever);
  const double depth =
      may_transform ? DepthWinogradCost(machine, problem).value_or(kNever) : kNever;
  const double least = std::min({direct, narrow, depth, tile ? tile->cost : kNever});
  if (tile && tile->cost == least) return PlanWinograd(machine, problem, tile->shape);
  if (depth == least) return PlanDepthWinograd(machine, problem);
  return narrow == least ? PlanNarrow(machine, problem) : PlanDirect(machine, problem);
}

}  // namespace cuboid
