// Max and average pooling of channels-last volumes.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"
#include "kernels/ops/stencil/geometry.h"

namespace cuboid {

struct PoolOptions {
  enum class Kind { kMax, kAverage };

  Kind kind = Kind::kMax;
  Axes3 size = {1, 1, 1};
  StencilOptions stencil;
  bool count_include_pad = false;
};

namespace op {

// Input: a volume [N, D, H, W, C] in FP32 or FP64. The maximum passes NaN on.
struct Pool {
  static constexpr std::string_view kKind = "Pool";
  PoolOptions options;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  std::optional<AxisSource> Source(int axis, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
