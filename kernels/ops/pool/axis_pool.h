// Pooling along one axis of a volume, at a cost that does not grow with the window. A wide pooling
// is three of these in a row, because both a maximum and a mean separate by axis.
#pragma once

#include "kernels/ops/pool/pool.h"

namespace cuboid::op {

// Input: a volume [N, D, H, W, C] in FP32 or FP64. Sums are kept in FP64, and nothing is ever taken
// out of one, so a NaN or a huge value reaches only the windows that hold it.
struct AxisPool {
  static constexpr std::string_view kKind = "AxisPool";
  // 0 for the depth. What the options say of the other two is left to other nodes.
  int spatial_axis = 0;
  PoolOptions options;

  // The same result, from a node that reads each window anew.
  Pool AsPool() const;
  bool IsIdentity() const;

  TensorSpec Output(Specs inputs) const { return AsPool().Output(inputs); }
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  std::optional<AxisSource> Source(int axis, Specs inputs) const {
    return AsPool().Source(axis, inputs);
  }
};

}  // namespace cuboid::op
