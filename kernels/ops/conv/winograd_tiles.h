// Where Winograd tiles lie along one axis. A dilated convolution is an ordinary one on each lattice
// of outputs a dilation apart, so a tile's outputs and inputs are that far apart too.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/ops/stencil/geometry.h"
#include "kernels/simd/winograd.h"

namespace cuboid {

class AxisTiles {
 public:
  AxisTiles(const StencilAxis& axis, TileAxis kind)
      : axis_(axis),
        sizes_(SizesOf(kind)),
        whole_groups_(axis.output / group()),
        long_lattices_(std::min(axis.output % group(), axis.dilation)) {}

  const StencilAxis& axis() const { return axis_; }
  int outputs() const { return sizes_.outputs; }
  int points() const { return sizes_.points; }
  // The outputs that one tile of each lattice covers, together.
  int64_t group() const { return sizes_.outputs * axis_.dilation; }
  int64_t count() const { return whole_groups_ * axis_.dilation + long_lattices_; }

  // Tiles are numbered in either of two ways. Group by group, they finish outputs in order.
  int64_t StartByGroup(int64_t tile) const {
    return tile / axis_.dilation * group() + tile % axis_.dilation;
  }

  // Lattice by lattice, each overlaps the one before it.
  struct Position {
    int64_t start;
    int64_t left_in_lattice;
  };
  Position ByLattice(int64_t tile) const {
    const int64_t in_long = long_lattices_ * (whole_groups_ + 1);
    const int64_t length = whole_groups_ + (tile < in_long ? 1 : 0);
    const int64_t index = tile < in_long ? tile : tile - long_lattices_;
    return {index % length * group() + index / length, length - index % length};
  }

  // Output `i` or input `i` of the tile that starts at output `start`, or -1 if it is outside.
  int64_t Output(int64_t start, int i) const {
    const int64_t output = start + i * axis_.dilation;
    return output < axis_.output ? output : -1;
  }
  int64_t Input(int64_t start, int i) const {
    const int64_t input = FirstInput(start) + i * axis_.dilation;
    return input >= 0 && input < axis_.input ? input : -1;
  }
  int64_t FirstInput(int64_t start) const { return start * axis_.stride - axis_.pad_before; }

 private:
  StencilAxis axis_;
  TileAxisSizes sizes_;
  int64_t whole_groups_;
  int64_t long_lattices_;  // Those that have a tile in the last, partial group.
};

}  // namespace cuboid
