// The statistics behind group and instance normalisation. See AddGroupNorm in
// graph/describe/layers.h.
//
// They are gathered plane by plane, so that each slab is read while it is still in cache, and
// become a scale and a shift for an epilogue.
#pragma once

#include <cstdint>

#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// Input: an FP32 volume. Output: sums and sums of squares in FP64, [N, D, parts of a plane, 2, C].
struct PlaneMoments {
  static constexpr std::string_view kKind = "PlaneMoments";

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

// Input: the volume's plane moments. Output: FP32, [N, C].
struct NormFactor {
  static constexpr std::string_view kKind = "NormFactor";
  enum class Which { kScale, kShift };

  Shape volume;
  int64_t groups = 1;
  float epsilon = 0;
  Which which = Which::kScale;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op

TensorSpec MomentsSpec(const Shape& volume);

// PlaneMoments for a volume whose layer has tallied them. Its input is the tallies.
OperatorPtr PlanMomentsFromTallies(const Shape& volume, const TallyLayout& layout);

}  // namespace cuboid
