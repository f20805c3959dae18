// The least and the largest value of each channel, in a whole volume or in each of its slices
// across one axis. It takes two nodes, so that the volume can stream through the first.
#pragma once

#include <optional>
#include <string_view>

#include "kernels/ops/description.h"

namespace cuboid::scan {

struct PlaneRanges {
  static constexpr std::string_view kKind = "PlaneRanges";

  std::optional<int> axis;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

// From the PlaneRanges for the same axis to FP32 [slices, channels, 2].
struct SliceRanges {
  static constexpr std::string_view kKind = "SliceRanges";

  std::optional<int> axis;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::scan
