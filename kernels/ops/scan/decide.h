// From scores to the class of each voxel, on the scores' own grid or on another.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/ops/description.h"
#include "kernels/ops/scan/sampling.h"

namespace cuboid::scan {

// Takes FP32 scores. Without regions, the class is the first largest channel. With them, it is 1
// plus the index of the last region whose channel passes the threshold, or 0 if none does.
struct Decide {
  static constexpr std::string_view kKind = "Decide";

  std::vector<int64_t> regions;
  float threshold = 0;
  bool passes_when_equal = false;

  int64_t ClassOf(const float* scores, int64_t channels) const;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

// Linear resampling and then Decide, with no resampled scores in between. Its inputs are the scores
// and their own classes. Where the voxels around a point agree, any mix of their scores has that
// class too, so only the points on a boundary are interpolated.
struct ResampleAndDecide {
  static constexpr std::string_view kKind = "ResampleAndDecide";

  Sampling axes;
  Decide decide;
  // For scores that are FP16 numbers: whether those interpolated are rounded to FP16 too.
  bool rounds_to_half = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::scan
