// N-dimensional boxes, the unit in which tensors travel.
#pragma once

#include <cstdint>

#include "kernels/base/shape.h"

namespace cuboid {

// The most tensor data in one message of a stream.
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;

struct Box {
  Shape offset;
  Shape shape;

  bool operator==(const Box&) const = default;
};

Box WholeBox(const Shape& shape);

// Throws INVALID_ARGUMENT unless the box has the tensor's rank and lies inside it.
void RequireInside(const Box& box, const Shape& tensor);

// The largest box of at most `max_elements` (and at least one) that is a single run of the tensor
// when its axes are laid out in `order`, slowest first.
Shape ContiguousBoxShape(const Shape& tensor, const AxisOrder& order, int64_t max_elements);

// A tensor cut into boxes, clipped at its far ends and numbered with order[0] advancing slowest.
class BoxGrid {
 public:
  // Throws INVALID_ARGUMENT unless box sizes are positive and `order` permutes the axes.
  BoxGrid(Shape tensor, Shape box_shape, AxisOrder order);

  int64_t size() const { return size_; }
  Box operator[](int64_t index) const;

 private:
  Shape tensor_;
  Shape box_shape_;
  AxisOrder order_;
  int64_t size_ = 1;
};

}  // namespace cuboid
