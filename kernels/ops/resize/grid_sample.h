// Samples an image or a volume at positions that another tensor holds, as registration does.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid::op {

// Inputs: [N, spatial axes..., C], and positions [N, any sizes..., one for each spatial axis], both
// FP32 or both FP64. A position names the last spatial axis first, and runs from -1 to 1 over the
// input. The result is [N, the sizes of the positions..., C].
struct GridSample {
  static constexpr std::string_view kKind = "GridSample";
  enum class Mode { kLinear, kNearest, kCubic };
  enum class Outside { kZero, kBorder, kReflect };
  Mode mode = Mode::kLinear;
  Outside outside = Outside::kZero;
  // Whether -1 and 1 are the centres of the outermost elements, and not their outer edges.
  bool align_corners = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::op
