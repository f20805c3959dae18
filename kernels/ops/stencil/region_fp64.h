// Walks a region one voxel at a time, for the FP64 operators, whose vectors come from Eigen.
#pragma once

#include <cstdint>

#include "kernels/ops/stencil/stencil_operator.h"

namespace cuboid {

// Calls visit(the voxel's input, the voxel's output).
template <typename Visit>
void ForEachVoxel(const RunArguments& arguments, const StencilBlock& block,
                  const StencilRegion& region, int64_t input_offset, const Visit& visit) {
  const double* input = arguments.inputs[0].at<const double>(0) + input_offset;
  auto* output = arguments.output.at<double>(block.plane);
  for (int64_t row = 0; row < region.rows; ++row) {
    for (int64_t column = 0; column < region.columns; ++column) {
      const int64_t voxel =
          region.first_voxel + row * region.voxel_row_step + column * region.voxel_column_step;
      visit(input + row * region.input_row_step + column * region.input_column_step,
            output + voxel * arguments.output.voxel_stride);
    }
  }
}

// Calls visit(the tap's number, its offset from the voxel's input).
template <typename Visit>
void ForEachTap(const StencilRegion& region, const Visit& visit) {
  for (int64_t row = 0; row < region.tap_row_count; ++row) {
    for (int64_t t = 0; t < region.taps_per_row; ++t) {
      visit(region.tap_rows[row].tap + t * region.tap_step,
            region.tap_rows[row].input_offset + t * region.input_tap_step);
    }
  }
}

}  // namespace cuboid
