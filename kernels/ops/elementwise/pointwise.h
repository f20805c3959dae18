// An epilogue on its own, for where no operator before it can apply it.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// Input: an FP32 tensor of any rank.
struct Pointwise {
  static constexpr std::string_view kKind = "Pointwise";

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
