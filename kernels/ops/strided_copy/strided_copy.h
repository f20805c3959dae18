// Copies an N-dimensional box between two strided arrays. Every operator that only moves data, and
// every change of layout at a graph's edge, comes down to this.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/parallel.h"
#include "kernels/base/shape.h"
#include "kernels/simd/isa.h"

namespace cuboid {

struct StridedCopy {
  int64_t element_size = 1;
  Shape shape;
  // In elements. A source stride may be zero or negative.
  Shape source_strides;
  Shape target_strides;
  // Whether the target will leave the caches before anything reads it.
  bool target_is_cold = false;
};

// The pointers address the element at index zero, need no alignment, and must not overlap.
void Copy(const Machine& machine, const Team& team, const StridedCopy& copy,
          const std::byte* source, std::byte* target);

}  // namespace cuboid
