// Sizes: 64-bit, with sums and products that refuse to overflow.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace cuboid {

using Shape = std::vector<int64_t>;
using AxisOrder = std::vector<int>;

inline constexpr int kMaxRank = 8;

// The largest size of anything, in elements or bytes. It is far enough below 2^63 for the sum of
// a few sizes to need no check.
inline constexpr int64_t kMaxSize = int64_t{1} << 56;

// These throw INVALID_ARGUMENT when the result is beyond ±kMaxSize.
int64_t CheckedAdd(int64_t a, int64_t b);
int64_t CheckedMul(int64_t a, int64_t b);

// Throws INVALID_ARGUMENT for a negative size, or if the sizes other than 0 multiply to too much.
int64_t ElementCount(std::span<const int64_t> shape);

// Row-major strides, in units of `element_size`.
Shape DenseStrides(std::span<const int64_t> shape, int64_t element_size = 1);

// result[i] = values[order[i]].
Shape Permute(const Shape& values, const AxisOrder& order);
AxisOrder IdentityOrder(size_t rank);
AxisOrder InverseOrder(const AxisOrder& order);

// For a >= 0 and b > 0.
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
};

// Part `index` of `total` items shared as evenly as possible among `parts`.
constexpr Range EvenPart(int64_t total, int64_t parts, int64_t index) {
  const int64_t extra = total % parts;
  const int64_t begin = total / parts * index + (index < extra ? index : extra);
  return {begin, begin + total / parts + (index < extra ? 1 : 0)};
}

}  // namespace cuboid
