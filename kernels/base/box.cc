#include "kernels/base/box.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid {

Box WholeBox(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

void RequireInside(const Box& box, const Shape& tensor) {
  bool inside = box.offset.size() == tensor.size() && box.shape.size() == tensor.size();
  for (size_t axis = 0; inside && axis < tensor.size(); ++axis) {
    inside = box.offset[axis] >= 0 && box.shape[axis] >= 0 &&
             box.shape[axis] <= tensor[axis] - box.offset[axis];
  }
  Require(inside, "the chunk at ", box.offset, " of shape ", box.shape,
          " does not lie inside a tensor of shape ", tensor);
}

Shape ContiguousBoxShape(const Shape& tensor, const AxisOrder& order, int64_t max_elements) {
  Shape box(tensor.size(), 1);
  for (auto axis = order.rbegin(); axis != order.rend() && max_elements > 1; ++axis) {
    box[*axis] = std::clamp<int64_t>(tensor[*axis], 1, max_elements);
    max_elements /= box[*axis];
  }
  return box;
}

BoxGrid::BoxGrid(Shape tensor, Shape box_shape, AxisOrder order)
    : tensor_(std::move(tensor)), box_shape_(std::move(box_shape)), order_(std::move(order)) {
  const AxisOrder axes = IdentityOrder(tensor_.size());
  Require(std::is_permutation(order_.begin(), order_.end(), axes.begin(), axes.end()),
          "the axis order ", order_, " does not fit a tensor of shape ", tensor_);
  Require(box_shape_.size() == tensor_.size() &&
              std::all_of(box_shape_.begin(), box_shape_.end(),
                          [](int64_t size) { return size > 0 && size <= kMaxSize; }),
          "the box shape ", box_shape_, " does not fit a tensor of shape ", tensor_);
  for (size_t axis = 0; axis < tensor_.size(); ++axis) {
    size_ = CheckedMul(size_, CeilDiv(tensor_[axis], box_shape_[axis]));
  }
}

Box BoxGrid::operator[](int64_t index) const {
  Box box = WholeBox(tensor_);
  for (auto axis = order_.rbegin(); axis != order_.rend(); ++axis) {
    const int64_t count = CeilDiv(tensor_[*axis], box_shape_[*axis]);
    box.offset[*axis] = index % count * box_shape_[*axis];
    box.shape[*axis] = std::min(box_shape_[*axis], tensor_[*axis] - box.offset[*axis]);
    index /= count;
  }
  return box;
}

}  // namespace cuboid
