// Moves data by mapping each axis on its own: output[i, j, ...] = input[f(i), g(j), ...]. Slicing,
// padding, tiling, broadcasting and nearest-neighbour resizing are all such maps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

struct AxisMap {
  // Of the output.
  int64_t size = 0;
  // The input index for an output index, or one outside the input for the fill value. Null for an
  // axis that stays as it is.
  std::function<int64_t(int64_t)> source;
  // Whether `source` never decreases, so that a volume can stream along this axis.
  bool ascending = true;
  // Output index i lies at about start + i * step, whatever is repeated or rounded.
  double start = 0;
  double step = 1;
};

// Maps that leave every axis as it is.
std::vector<AxisMap> IdentityMaps(const Shape& shape);

// `size` elements from `start` on, `step` apart.
AxisMap SliceMap(int64_t length, int64_t start, int64_t step, int64_t size);

enum class PadMode { kConstant, kEdge, kReflect, kWrap };

// Negative amounts crop, and do so before anything is padded.
AxisMap PadMap(int64_t length, int64_t before, int64_t after, PadMode mode);

namespace op {

// Takes any type. `fill` is one element, or empty for zero.
struct Remap {
  static constexpr std::string_view kKind = "Remap";
  std::vector<AxisMap> maps;
  std::vector<std::byte> fill;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  std::optional<AxisSource> Source(int axis, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
