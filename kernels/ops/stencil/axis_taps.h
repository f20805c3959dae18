// Which taps of a stencil fall inside the input, along one axis.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/ops/stencil/geometry.h"

namespace cuboid {

struct Progression {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 0;

  int64_t operator[](int64_t index) const { return first + index * step; }
};

// Outputs that share their taps. Output i takes tap t from the input
//   first_input + i * input_step + t * input_tap_step.
struct TapSegment {
  Progression outputs;
  Progression taps;
  int64_t first_input = 0;
  int64_t input_step = 1;
  int64_t input_tap_step = 1;
  // How many taps lie on the input or its padding.
  int64_t padded_taps = 0;

  // The part whose outputs lie in `range`.
  TapSegment Within(Range range) const;
};

// Cuts the outputs into segments, of which there are at most a few for each tap and each stride.
std::vector<TapSegment> SegmentsOf(const StencilAxis& axis);

}  // namespace cuboid
