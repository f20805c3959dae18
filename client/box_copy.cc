#include "client/box_copy.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

namespace cuboid::client {
namespace {

struct Axis {
  int64_t size = 1;
  int64_t from = 0;
  int64_t to = 0;
};

// Copies items of `bytes` bytes in square tiles, so that both sides use whole cache lines even when
// their fastest axes differ. A constant kBytes turns the memcpy into one move.
template <int64_t kBytes>
void CopyPlane(const std::byte* from, std::byte* to, Axis outer, Axis inner, int64_t bytes) {
  constexpr int64_t kTile = 32;
  for (int64_t first_row = 0; first_row < outer.size; first_row += kTile) {
    for (int64_t first = 0; first < inner.size; first += kTile) {
      const int64_t last = std::min(first + kTile, inner.size);
      for (int64_t row = first_row; row < std::min(first_row + kTile, outer.size); ++row) {
        for (int64_t i = first; i < last; ++i) {
          std::memcpy(to + row * outer.to + i * inner.to, from + row * outer.from + i * inner.from,
                      kBytes > 0 ? kBytes : bytes);
        }
      }
    }
  }
}

auto* PlaneCopier(int64_t bytes) {
  switch (bytes) {
    case 1:
      return CopyPlane<1>;
    case 2:
      return CopyPlane<2>;
    case 4:
      return CopyPlane<4>;
    case 8:
      return CopyPlane<8>;
    default:
      return CopyPlane<0>;
  }
}

// Removes and returns the axis with the smallest stride on one side.
Axis TakeFastest(std::vector<Axis>& axes, int64_t Axis::*stride) {
  if (axes.empty()) return {};
  const auto fastest =
      std::min_element(axes.begin(), axes.end(),
                       [&](const Axis& a, const Axis& b) { return a.*stride < b.*stride; });
  const Axis axis = *fastest;
  axes.erase(fastest);
  return axis;
}

void Copy(const std::byte* from, const Shape& from_strides, std::byte* to, const Shape& to_strides,
          const Shape& shape, int64_t bytes) {
  if (ElementCount(shape) == 0) return;
  std::vector<Axis> axes;  // Fastest first.
  int64_t planes = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (axes.empty() && from_strides[axis] == bytes && to_strides[axis] == bytes) {
      bytes *= shape[axis];
    } else {
      axes.push_back({shape[axis], from_strides[axis], to_strides[axis]});
      planes *= shape[axis];
    }
  }
  const Axis inner = TakeFastest(axes, &Axis::to);
  const Axis outer = TakeFastest(axes, &Axis::from);
  planes /= inner.size * outer.size;
  auto* const copy_plane = PlaneCopier(bytes);
  for (int64_t plane = 0; plane < planes; ++plane) {
    int64_t from_offset = 0;
    int64_t to_offset = 0;
    int64_t rest = plane;
    for (const Axis& axis : axes) {
      from_offset += rest % axis.size * axis.from;
      to_offset += rest % axis.size * axis.to;
      rest /= axis.size;
    }
    copy_plane(from + from_offset, to + to_offset, outer, inner, bytes);
  }
}

}  // namespace

int64_t ByteOffset(const Box& box, const Shape& strides) {
  return std::inner_product(box.offset.begin(), box.offset.end(), strides.begin(), int64_t{0});
}

void PackBox(const std::byte* array, const Shape& strides, const Box& box, int64_t element_size,
             std::byte* packed) {
  Copy(array + ByteOffset(box, strides), strides, packed, DenseStrides(box.shape, element_size),
       box.shape, element_size);
}

void UnpackBox(const std::byte* packed, const Box& box, int64_t element_size, std::byte* array,
               const Shape& strides) {
  Copy(packed, DenseStrides(box.shape, element_size), array + ByteOffset(box, strides), strides,
       box.shape, element_size);
}

int64_t RunBytes(const Shape& box_shape, const Shape& strides, int64_t element_size) {
  int64_t run = element_size;
  for (size_t axis = box_shape.size(); axis-- > 0;) {
    if (box_shape[axis] != 1 && strides[axis] != run) break;
    run *= box_shape[axis];
  }
  return run;
}

}  // namespace cuboid::client
