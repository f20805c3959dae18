// Max and average pooling of channels-last volumes.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"
#include "kernels/ops/stencil/geometry.h"
#include "kernels/simd/isa.h"

namespace cuboid {

struct PoolOptions {
  enum class Kind { kMax, kAverage };

  Kind kind = Kind::kMax;
  Axes3 size = {1, 1, 1};
  StencilOptions stencil;
  bool count_include_pad = false;
};

// Input: a volume [N, D, H, W, C] in FP32 or FP64. The maximum passes NaN on.
OperatorPtr PlanPool(const Machine& machine, const TensorSpec& input, const PoolOptions& options);

}  // namespace cuboid
