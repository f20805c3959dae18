// Products of two matrices that are both computed, as in attention. A product with weights is a
// convolution of one tap: see ops/matmul/dense.h.
#pragma once

#include <cstdint>

#include "kernels/base/shape.h"
#include "kernels/simd/isa.h"
#include "kernels/simd/pointwise.h"

namespace cuboid {

// Steps are in floats.
struct StridedMatrix {
  const float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_step;
  int64_t column_step;
};

// The right factor, as [panel of columns][row][column in the panel], padded with zeros.
struct PackedMatrix {
  float* data;
  int64_t rows;
  int64_t columns;
};

struct ProductKernels {
  int panel_columns;
  int tile_rows;

  int64_t PackedFloats(int64_t rows, int64_t columns) const {
    return CheckedMul(rows, RoundUp(columns, panel_columns));
  }

  // Packs the matrix times `factor` into PackedFloats floats.
  PackedMatrix (*pack)(const StridedMatrix& matrix, float factor, float* to);
  // Multiplies `rows` rows of `left`. The right factor has at least one row.
  void (*multiply)(Voxels<const float> left, int64_t rows, const PackedMatrix& right,
                   Voxels<float> result);

  template <Isa>
  static const ProductKernels& Compiled();
};

}  // namespace cuboid
