// Whether a tensor whose axes lie in any order in memory can take another shape without a copy.
#pragma once

#include <optional>

#include "kernels/base/shape.h"

namespace cuboid {

// Given the step between neighbours along each axis of `from`, those for `to`, if there are any.
// The two shapes have equally many elements, and at least one.
inline std::optional<Shape> ReshapedSteps(const Shape& from, const Shape& steps, const Shape& to) {
  Shape result(to.size());
  // What is left of the old axes that were merged so far, and its step.
  int64_t length = 1;
  int64_t step = 1;
  size_t old = from.size();
  for (size_t axis = to.size(); axis-- > 0;) {
    while (length % to[axis] != 0) {
      if (from[--old] == 1) continue;
      if (length == 1) step = steps[old];
      if (steps[old] != step * length) return std::nullopt;
      length *= from[old];
    }
    result[axis] = step;
    step *= to[axis];
    length /= to[axis];
  }
  return result;
}

}  // namespace cuboid
