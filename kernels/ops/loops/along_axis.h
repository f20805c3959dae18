// The base of operators that work on each line along one axis of their only input.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "kernels/ops/description.h"
#include "kernels/ops/loops/tiles.h"

namespace cuboid {

// Such an operator goes plane by plane if the axis lies within a plane.
class AlongAxisOperator : public Operator {
 public:
  // The most lines that ForEachBundle passes at once.
  static constexpr int64_t kMaxLines = 256;

  AlongAxisOperator(const TensorSpec& input, int axis, DataType output_type, int64_t output_length)
      : Operator(WithLength({output_type, input.shape}, axis, output_length)),
        planewise_(axis >= FirstPlaneAxis(input.shape)),
        length_(input.shape[axis]),
        output_length_(output_length),
        stride_(ElementCount(std::span(input.shape).subspan(axis + 1))),
        rows_(ElementCount(std::span(input.shape)
                               .first(axis)
                               .subspan(planewise_ ? FirstPlaneAxis(input.shape) : 0))) {}

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    const int64_t planes = PlaneCount(output().shape);
    return planewise_ ? std::min(begin + wanted, planes) : planes;
  }
  std::optional<Range> InputPlanes(int /*input*/, Range planes) const override {
    return planewise_ ? std::optional(planes) : std::nullopt;
  }
  int64_t Portions(Range planes) const override {
    constexpr double kElementCycles = 8;
    const double growth =
        static_cast<double>(length_ + output_length_) / static_cast<double>(output_length_);
    return PortionsByElements(planes, kElementCycles * growth);
  }

 protected:
  // Of a line of the input.
  int64_t length() const { return length_; }
  // Between the elements of a line.
  int64_t stride() const { return stride_; }

  // Calls body(input, output, rows, columns) for blocks of lines, in parallel. The lines of a row
  // start at neighbouring elements, and rows are a whole line's extent apart.
  template <typename In, typename Out, typename Body>
  void ForEachBlock(const RunArguments& arguments, const Body& body) const {
    const TileGrid grid = {rows_, stride_, std::max(length_, output_length_)};
    ForEachTile(
        arguments, planewise_ ? arguments.planes : Range{0, 1}, grid, [&](const Tile& tile) {
          const int64_t start = tile.rows.begin * stride_;
          // An empty input has no memory to point into.
          const In* input = length_ == 0 ? nullptr
                                         : arguments.inputs[0].at<In>(tile.plane) +
                                               start * length_ + tile.columns.begin;
          body(input,
               arguments.output.at<Out>(tile.plane) + start * output_length_ + tile.columns.begin,
               tile.rows.size(), tile.columns.size());
        });
  }

  // Calls body(input, output, lines) for each bundle of lines within one row of a block.
  template <typename In, typename Out, typename Body>
  void ForEachBundle(const RunArguments& arguments, const Body& body) const {
    ForEachBlock<In, Out>(
        arguments, [&](const In* input, Out* output, int64_t rows, int64_t columns) {
          for (int64_t row = 0; row < rows; ++row) {
            for (int64_t column = 0; column < columns; column += kMaxLines) {
              body(length_ == 0 ? input : input + row * length_ * stride_ + column,
                   output + row * output_length_ * stride_ + column,
                   std::min(kMaxLines, columns - column));
            }
          }
        });
  }

 private:
  bool planewise_;
  int64_t length_;
  int64_t output_length_;
  int64_t stride_;
  int64_t rows_;
};

}  // namespace cuboid
