// Resamples values one axis after the other, with any interpolation for each.
#pragma once

#include <optional>
#include <string_view>

#include "kernels/ops/description.h"
#include "kernels/ops/scan/sampling.h"

namespace cuboid::scan {

// The result is FP32. An optional second input, from SliceRanges, clips it.
struct Resample {
  static constexpr std::string_view kKind = "Resample";

  Sampling axes;
  // The axis that those ranges were measured across. It must take its nearest slice.
  std::optional<int> range_axis;
  // Whether each result is rounded to the nearest FP16 number.
  bool rounds_to_half = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::scan
