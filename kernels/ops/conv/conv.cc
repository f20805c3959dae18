#include "kernels/ops/conv/conv.h"

#include "kernels/base/status.h"
#include "kernels/ops/conv/depthwise.h"
#include "kernels/ops/conv/direct.h"

namespace cuboid {

OperatorPtr PlanConv(const Machine& machine, const TensorSpec& input, const TensorSpec& filter,
                     const ConvOptions& options) {
  Require(input.type == DataType::kFp32 && filter.type == DataType::kFp32,
          "the input and the filter must be FP32, but are ", input.type, " and ", filter.type);
  const ConvProblem problem = ConvProblem::Check(input, filter, options);
  if (problem.groups > 1 && problem.inputs == 1 && problem.outputs == 1) {
    return PlanDepthwise(machine, problem);
  }
  return PlanDirect(machine, problem);
}

}  // namespace cuboid
