// Cuts the work of a rearrangement on any box of its input into strided copies.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/base/box.h"
#include "kernels/ops/rearrange/rearrangement.h"

namespace cuboid {

// A path through a tensor: each loop of a piece advances one axis by a fixed amount.
struct Walk {
  Shape origin;
  AxisOrder axes;
  Shape steps;

  // For a tensor, or a box of one, that starts at `corner` and has `strides`.
  int64_t Offset(const Shape& corner, const Shape& strides) const;
  Shape Strides(const Shape& strides) const;
};

// Nested loops that copy elements of the input to the output.
struct Piece {
  Shape counts;
  Walk from;
  Walk to;

  // The smallest box of the output that holds the piece.
  Box Target() const;
};

// Yields pieces one at a time, since a box may have very many.
class PieceCursor {
 public:
  // `box` is not empty. With `as_boxes`, each piece fills its Target(); otherwise pieces are fewer.
  PieceCursor(const Rearrangement& rearrangement, Box box, bool as_boxes);

  std::optional<Piece> Next();

 private:
  // The indices first + i * step + j, for i < count and j < run.
  struct Segment {
    int64_t first = 0;
    int64_t count = 0;
    int64_t step = 1;
    int64_t run = 1;
  };

  // The part of one dimension that lies in a box, as a list of segments, some of them empty.
  class Cut {
   public:
    Cut(const Dimension& dimension, const Box& box, bool as_boxes);
    // Returns false, having gone back to the first segment, after the last.
    bool Advance();
    const Segment& segment() const { return segment_; }

   private:
    bool Seek(int64_t index);
    Segment At(int64_t index) const;

    const Dimension* dimension_;
    Range major_;
    Range minor_;
    bool by_phase_;
    int64_t intervals_ = 1;
    int64_t parts_ = 1;
    int64_t index_ = 0;
    Segment segment_;
  };

  bool StartNextBlock();

  const Rearrangement* rearrangement_;
  Box rest_;
  bool as_boxes_;
  bool block_done_ = true;
  std::vector<Cut> cuts_;
  bool started_ = false;
};

// Padding as a rearrangement of its own, whose input is the padded tensor.
struct PadRegions {
  Rearrangement rearrangement;
  std::vector<Box> boxes;
};
PadRegions FindPadRegions(const Rearrangement& rearrangement);

// Whether only boxes that span the whole batch axis leave as large boxes.
bool GathersFromBatch(const Rearrangement& rearrangement);

// The shape in which to cut `region` of the input, for long runs in both input and output.
Shape PreferredBoxShape(const Rearrangement& rearrangement, const Shape& region,
                        int64_t max_elements);

}  // namespace cuboid
