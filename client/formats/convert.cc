#include "client/formats/convert.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/base/visit_type.h"

namespace cuboid::client {
namespace {

constexpr int64_t kBlock = 1024;

// Each type converts to and from one wide type, which keeps the number of loops linear.
template <typename Wide>
void Widen(const std::byte* from, DataType type, int64_t count, Wide* wide) {
  VisitType(type == DataType::kBool ? DataType::kUint8 : type,
            [&]<typename T>(std::type_identity<T>) {
              for (int64_t i = 0; i < count; ++i) {
                T value;
                std::memcpy(static_cast<void*>(&value), from + i * sizeof(T), sizeof(T));
                if constexpr (std::is_arithmetic_v<T>) {
                  wide[i] = static_cast<Wide>(value);
                } else {
                  wide[i] = static_cast<float>(value);
                }
              }
            });
}

template <typename Wide>
void Narrow(const Wide* wide, int64_t count, DataType type, std::byte* to) {
  VisitType(type, [&]<typename T>(std::type_identity<T>) {
    for (int64_t i = 0; i < count; ++i) {
      using Limits = std::numeric_limits<T>;
      if constexpr (std::is_integral_v<T>) {
        Require(wide[i] >= static_cast<Wide>(Limits::min()) &&
                    wide[i] < static_cast<Wide>(Limits::max()) + 1 &&
                    wide[i] == std::trunc(wide[i]),
                "the value ", wide[i], " does not fit the type ", type);
      }
      const auto value = static_cast<T>(
          static_cast<std::conditional_t<std::is_arithmetic_v<T>, Wide, float>>(wide[i]));
      std::memcpy(to + i * sizeof(T), &value, sizeof(T));
    }
  });
}

template <typename Wide>
void ConvertThrough(const std::byte* from, DataType from_type, std::byte* to, DataType to_type,
                    int64_t count, Scaling scaling) {
  std::array<Wide, kBlock> wide;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t size = std::min(kBlock, count - first);
    Widen(from + first * SizeOf(from_type), from_type, size, wide.data());
    if (scaling != Scaling{}) {
      for (int64_t i = 0; i < size; ++i) wide[i] = wide[i] * scaling.slope + scaling.intercept;
    }
    Narrow(wide.data(), size, to_type, to + first * SizeOf(to_type));
  }
}

}  // namespace

void Convert(const std::byte* from, DataType from_type, std::byte* to, DataType to_type,
             int64_t count, Scaling scaling) {
  // A double would round large 64-bit integers.
  if (!IsFloat(to_type) && SizeOf(from_type) == 8) {
    ConvertThrough<long double>(from, from_type, to, to_type, count, scaling);
  } else {
    ConvertThrough<double>(from, from_type, to, to_type, count, scaling);
  }
}

void SwapBytes(std::byte* elements, int64_t element_size, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::reverse(elements + i * element_size, elements + (i + 1) * element_size);
  }
}

}  // namespace cuboid::client
