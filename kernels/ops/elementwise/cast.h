// Conversion between element types.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// Takes any two types and any rank, plane by plane. A floating-point result is rounded to the
// nearest even value. A floating-point input becomes an integer by truncation, saturating at the
// ends of the range, with NaN as 0. Integers wrap around, and all but zero is true.
struct Cast {
  static constexpr std::string_view kKind = "Cast";
  DataType to = DataType::kFp32;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
