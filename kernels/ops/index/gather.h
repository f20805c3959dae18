// Picks slices of a tensor by indices that another tensor holds.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// Inputs: a tensor of any type, and INT64 indices along `axis`, negative ones from its end. The
// axes of the indices take the place of that axis. Run throws INVALID_ARGUMENT for an index that
// is out of range.
struct Gather {
  static constexpr std::string_view kKind = "Gather";
  int axis = 0;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
