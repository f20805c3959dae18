// The operators that only move data, each described by where it puts every index. Planning throws
// INVALID_ARGUMENT, naming the option, if the options do not fit the input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "kernels/base/layout.h"
#include "kernels/base/tensor.h"

namespace cuboid {

// One digit of an index. Each step of it advances `axis` of the tensor by `weight`.
struct Digit {
  int axis = 0;
  int64_t size = 1;
  int64_t weight = 1;
};

// Where a tensor keeps a dimension: index + shift = major * minor.size + minor. An axis that holds
// several digits is a mixed-radix number. Only axis 0 ever does.
struct Placement {
  Digit major;
  Digit minor;
  int64_t shift = 0;

  int64_t extent() const { return major.size * minor.size; }
  // Whether the minor digit is a block's phase, which shares the batch axis.
  bool in_batch() const { return minor.size > 1 && minor.axis == 0; }
};

// The indices [0, size) are copied. The rest of `from` is cropped, and the rest of `to` is padded.
struct Dimension {
  int64_t size = 1;
  Placement from;
  Placement to;
};

struct Rearrangement {
  TensorSpec input;
  TensorSpec output;
  std::vector<Dimension> dimensions;
  // One element.
  std::vector<std::byte> padding;
};

using Scalar = std::variant<int64_t, uint64_t, double>;

// Reverses the axes unless given `perm`, whose negative entries count from the end.
Rearrangement Transposition(const TensorSpec& input, const std::optional<Shape>& perm);

// As TensorFlow's. `paddings` and `crops` hold a before and an after for each entry of
// `block_shape`, or nothing for zeros. `pad_value` must fit the input's type.
Rearrangement SpaceToBatch(const TensorSpec& input, const Shape& block_shape, const Shape& paddings,
                           Scalar pad_value);
Rearrangement BatchToSpace(const TensorSpec& input, const Shape& block_shape, const Shape& crops);

// `vector_width` is the output's. The input's is in its shape.
Rearrangement LayoutConversion(const TensorSpec& input, Format from, Format to,
                               int64_t vector_width);

}  // namespace cuboid
