// Arithmetic that is defined for every pair of values.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

namespace cuboid::scalar {

// Signed integers are added and multiplied as unsigned ones, which wrap around.
template <typename T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <typename T>
T Add(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}

template <typename T>
T Mul(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

template <typename T>
T Neg(T a) {
  return static_cast<T>(-static_cast<Wrapping<T>>(a));
}

template <typename T>
bool IsNan(T a) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(a);
  return false;
}

template <typename T>
bool IsNegative(T a) {
  if constexpr (std::is_signed_v<T>) return a < 0;
  return false;
}

template <typename T>
T Max(T a, T b) {
  return a > b || IsNan(a) ? a : b;
}

template <typename T>
T Min(T a, T b) {
  return a < b || IsNan(a) ? a : b;
}

template <typename T>
T Div(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) return 0;
    if (std::is_signed_v<T> && b == T(-1)) return Neg(a);
  }
  return a / b;
}

template <typename T>
T TruncMod(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
}

template <typename T>
T FloorMod(T a, T b) {
  const T remainder = TruncMod(a, b);
  if (remainder == 0) return IsNegative(b) ? Neg(T{0}) : T{0};
  return IsNegative(remainder) != IsNegative(b) ? remainder + b : remainder;
}

template <typename T>
T Pow(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    // The reciprocal truncates to zero, unless the base is 1 or -1.
    if (IsNegative(exponent)) base = Div(T{1}, base);
    T power = 1;
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1U) {
      if ((bits & 1U) != 0) power = Mul(power, base);
      base = Mul(base, base);
    }
    return power;
  } else {
    return std::pow(base, exponent);
  }
}

}  // namespace cuboid::scalar
