#include "tests/reference/rearrange.h"

#include <cstring>
#include <numeric>

namespace cuboid::reference {
namespace {

// Visits the indices in row-major order.
template <typename Visit>
void ForEachIndex(const Shape& shape, const Visit& visit) {
  Shape index(shape.size(), 0);
  for (int64_t left = ElementCount(shape); left > 0; --left) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
  }
}

int64_t Flat(const Shape& index, const Shape& shape) {
  int64_t flat = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) flat = flat * shape[axis] + index[axis];
  return flat;
}

// Arranges N, the spatial axes and C, each a size or an index, as a format does. `major` and
// `minor` give the two parts of a divided axis.
template <typename Major, typename Minor>
Shape Arrange(const Shape& values, std::string_view format, Major major, Minor minor) {
  const int64_t n = values.front();
  const int64_t c = values.back();
  Shape spatial(values.begin() + 1, values.end() - 1);
  const auto around = [&](Shape before, const Shape& after) {
    before.insert(before.end(), spatial.begin(), spatial.end());
    before.insert(before.end(), after.begin(), after.end());
    return before;
  };
  if (format == "NHWC") return values;
  if (format == "NCHW" || format == "OIHW") return around({n, c}, {});
  if (format == "HWNC") return around({}, {n, c});
  if (format == "HWCN" || format == "HWIO") return around({}, {c, n});
  if (format != "NHWC_VECT_W") return around({n, major(c)}, {minor(c)});
  const int64_t w = spatial.back();
  spatial.back() = major(w);
  return around({n}, {c, minor(w)});
}

}  // namespace

void CopyElements(int64_t size, const Shape& shape, const std::byte* source,
                  const Shape& source_strides, std::byte* target, const Shape& target_strides) {
  ForEachIndex(shape, [&](const Shape& index) {
    const auto offset = [&](const Shape& strides) {
      return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0}) * size;
    };
    std::memcpy(target + offset(target_strides), source + offset(source_strides), size);
  });
}

Tensor Transpose(const Tensor& input, const AxisOrder& perm) {
  const Shape& from = input.spec().shape;
  const int64_t size = SizeOf(input.spec().type);
  Shape shape;
  for (const int axis : perm) shape.push_back(from[axis]);
  Tensor output({input.spec().type, shape});
  Shape source(from.size());
  ForEachIndex(shape, [&](const Shape& index) {
    for (size_t axis = 0; axis < perm.size(); ++axis) source[perm[axis]] = index[axis];
    std::memcpy(output.data() + Flat(index, shape) * size, input.data() + Flat(source, from) * size,
                size);
  });
  return output;
}

Tensor SpaceToBatch(const Tensor& input, const Shape& blocks, const Shape& paddings,
                    const std::byte* padding) {
  const Shape& from = input.spec().shape;
  const int64_t size = SizeOf(input.spec().type);
  Shape shape = from;
  for (size_t i = 0; i < blocks.size(); ++i) {
    shape[0] *= blocks[i];
    shape[i + 1] = (from[i + 1] + paddings[2 * i] + paddings[2 * i + 1]) / blocks[i];
  }
  Tensor output({input.spec().type, shape});
  Shape source;
  ForEachIndex(shape, [&](const Shape& index) {
    source = index;
    source[0] = index[0] % from[0];
    int64_t phase = index[0] / from[0];
    bool inside = true;
    for (size_t i = blocks.size(); i-- > 0; phase /= blocks[i]) {
      source[i + 1] = index[i + 1] * blocks[i] + phase % blocks[i] - paddings[2 * i];
      inside = inside && source[i + 1] >= 0 && source[i + 1] < from[i + 1];
    }
    std::memcpy(output.data() + Flat(index, shape) * size,
                inside ? input.data() + Flat(source, from) * size : padding, size);
  });
  return output;
}

Tensor InFormat(const Tensor& input, std::string_view format, int64_t vector_width) {
  const Shape& from = input.spec().shape;
  const int64_t size = SizeOf(input.spec().type);
  const auto quotient = [&](int64_t value) { return value / vector_width; };
  const Shape shape = Arrange(from, format, quotient, [&](int64_t) { return vector_width; });
  Tensor output({input.spec().type, shape});
  ForEachIndex(from, [&](const Shape& index) {
    const Shape target =
        Arrange(index, format, quotient, [&](int64_t value) { return value % vector_width; });
    std::memcpy(output.data() + Flat(target, shape) * size, input.data() + Flat(index, from) * size,
                size);
  });
  return output;
}

}  // namespace cuboid::reference
