#include "kernels/base/shape.h"

#include <numeric>

#include "kernels/base/status.h"

namespace cuboid {
namespace {

bool InRange(int64_t size) { return size >= -kMaxSize && size <= kMaxSize; }

}  // namespace

int64_t CheckedAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  const bool overflow = __builtin_add_overflow(a, b, &sum);
  Require(!overflow && InRange(sum), "the size ", a, " + ", b, " is too large");
  return sum;
}

int64_t CheckedMul(int64_t a, int64_t b) {
  int64_t product = 0;
  const bool overflow = __builtin_mul_overflow(a, b, &product);
  Require(!overflow && InRange(product), "the size ", a, " x ", b, " is too large");
  return product;
}

int64_t ElementCount(std::span<const int64_t> shape) {
  int64_t product = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || __builtin_mul_overflow(product, size == 0 ? 1 : size, &product) ||
        !InRange(product)) {
      Fail(StatusCode::kInvalidArgument, "the shape ", Shape(shape.begin(), shape.end()),
           size < 0 ? " has a negative size" : " is too large");
    }
  }
  return empty ? 0 : product;
}

Shape DenseStrides(std::span<const int64_t> shape, int64_t element_size) {
  Shape strides(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = element_size;
    element_size = CheckedMul(element_size, shape[axis]);
  }
  return strides;
}

Shape Permute(const Shape& values, const AxisOrder& order) {
  Shape result(order.size());
  for (size_t i = 0; i < order.size(); ++i) result[i] = values[order[i]];
  return result;
}

AxisOrder IdentityOrder(size_t rank) {
  AxisOrder order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

AxisOrder InverseOrder(const AxisOrder& order) {
  AxisOrder inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int>(i);
  return inverse;
}

}  // namespace cuboid
