#include "kernels/ops/conv/conv.h"

#include <algorithm>
#include <limits>

#include "kernels/base/status.h"
#include "kernels/ops/conv/conv_fp64.h"
#include "kernels/ops/conv/depth_winograd.h"
#include "kernels/ops/conv/depthwise.h"
#include "kernels/ops/conv/direct.h"
#include "kernels/ops/conv/int16_direct.h"
#include "kernels/ops/conv/narrow.h"
#include "kernels/ops/conv/winograd.h"
#include "kernels/ops/conv/winograd_choice.h"
#include "kernels/ops/stencil/stencil_operator.h"

namespace cuboid {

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

OperatorPtr op::Conv::Choose(const Target& target, Specs inputs) const {
  const Machine& machine = target.machine;
  ConvProblem problem = ConvProblem::Check(inputs[0], inputs[1], options);
  problem.precision = target.precision;
  if (problem.type == DataType::kFp64) return PlanConvFp64(machine, problem, fp64_relu);
  if (problem.groups > 1 && problem.inputs == 1 && problem.outputs == 1) {
    return PlanDepthwise(machine, problem);
  }
  constexpr double kNever = std::numeric_limits<double>::infinity();
  const bool may_transform =
      options.algorithm == ConvOptions::Algorithm::kAuto && !target.direct_convolution;
  const std::optional<WinogradChoice> tile =
      may_transform ? ChooseTile(machine, problem) : std::nullopt;
  const double direct = DirectCost(machine, problem);
  const double narrow = NarrowCost(machine, problem).value_or(kNever);
  const double depth =
      may_transform ? DepthWinogradCost(machine, problem).value_or(kNever) : kNever;
  const double int16 = Int16DirectCost(machine, problem).value_or(kNever);
  const double least = std::min({direct, narrow, depth, int16, tile ? tile->cost : kNever});
  if (tile && tile->cost == least)
    return PlanWinograd(machine, problem, tile->shape, tile->products);
  if (int16 == least) return PlanInt16Direct(machine, problem);
  if (depth == least) return PlanDepthWinograd(machine, problem);
  return narrow == least ? PlanNarrow(machine, problem) : PlanDirect(machine, problem);
}

}  // namespace cuboid
