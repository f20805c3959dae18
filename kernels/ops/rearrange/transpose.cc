#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/ops/rearrange/rearrangement.h"

namespace cuboid {

Rearrangement Transposition(const TensorSpec& input, const std::optional<Shape>& perm) {
  const int rank = input.rank();
  AxisOrder order = IdentityOrder(rank);
  if (perm) {
    Shape axes = *perm;
    for (int64_t& axis : axes) axis += axis < 0 ? rank : 0;
    Require(std::is_permutation(axes.begin(), axes.end(), order.begin(), order.end()), "perm ",
            *perm, " must name each axis of the input ", input.shape, " once");
    order.assign(axes.begin(), axes.end());
  } else {
    std::reverse(order.begin(), order.end());
  }

  Rearrangement result = {.input = input, .output = {input.type, Permute(input.shape, order)}};
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = result.output.shape[axis];
    result.dimensions.push_back(
        {.size = size, .from = {.major = {order[axis], size}}, .to = {.major = {axis, size}}});
  }
  return result;
}

}  // namespace cuboid
