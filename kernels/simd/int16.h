// Matrix products in 16-bit integers, for precision=fast. One instruction does two products in each
// lane, and the weights take half the memory.
//
// Nothing is calibrated. Each row of inputs is scaled, as it is needed, to a Euclidean length of
// kInputLength, and each column of weights to at most 2^31 over that. By the Cauchy-Schwarz
// inequality no sum can then overflow, whatever the values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "kernels/simd/stencil.h"

namespace cuboid {

inline constexpr float kInputLength = 32700;

// A panel is two vectors of outputs, or one at the end. It has a float for each output, which turns
// its sums back to scale, and then the weights: [tap][input / 2][output][2], padded with zeros to
// whole vectors of inputs and outputs.
struct Int16Matrix {
  // A factor for each input channel, which its weights have been divided by. It keeps a channel
  // with large values and small weights from taking all the bits.
  const float* balance;
  const float* panels;
  int64_t taps;
  int64_t inputs;
  int64_t outputs;
};

// The products of consecutive Winograd points, whose matrices follow one another.
struct Int16Points {
  const float* input;
  float* output;
  int64_t vector_stride;
  int64_t tiles;
  int64_t count;
  Int16Matrix first;
  int64_t matrix_floats;
};

// Only for a Machine that has_int16_products.
struct Int16Kernels {
  int lanes;
  // The rows of a register tile.
  int tile_rows;

  // Room for one tile's rounded rows, each of `vectors` vectors of inputs.
  int64_t RowBytes(int64_t vectors) const {
    return (int64_t{lanes} * 4 + vectors * tile_rows * lanes * 2 + 63) / 64 * 64;
  }

  // A row that is not finite, or too large to square, gives results that are not finite. `scratch`
  // has twice RowBytes.
  void (*multiply_points)(const Int16Points& points, PrefetchQueue& queue, std::byte* scratch);
  // Computes `channels`, which start a panel. It hands such a row's voxel to `leave_out` instead.
  // `scratch` has RowBytes.
  void (*convolve)(const StencilRegion& region, const float* input, const Int16Matrix& matrix,
                   Range channels, const OutputPlane& plane, std::byte* scratch,
                   const std::function<void(int64_t voxel)>& leave_out);

  template <Isa>
  static const Int16Kernels& Compiled();
};

}  // namespace cuboid
