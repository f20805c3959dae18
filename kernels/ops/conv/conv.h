// Convolution and transposed convolution of channels-last volumes.
#pragma once

#include <cstdint>

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"
#include "kernels/ops/stencil/geometry.h"
#include "kernels/simd/isa.h"

namespace cuboid {

struct ConvOptions {
  enum class Algorithm { kAuto, kDirect };

  StencilOptions stencil;
  int64_t groups = 1;
  Algorithm algorithm = Algorithm::kAuto;
  // Where the filter has its axes D, H, W, I and O. {2, 3, 4, 1, 0} is OIDHW. I is always this
  // operator's input channels. O counts all groups and I one; a transposed convolution also takes
  // PyTorch's convention, where I counts all groups and O one.
  AxisOrder filter_axes = {0, 1, 2, 3, 4};
};

// Inputs: a volume [N, D, H, W, C] and a rank-5 filter, both FP32. The bias and the activation are
// the epilogue. AddConv in graph/layers.h takes every floating-point type.
OperatorPtr PlanConv(const Machine& machine, const TensorSpec& input, const TensorSpec& filter,
                     const ConvOptions& options);

}  // namespace cuboid
