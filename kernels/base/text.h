// Builds messages from mixed values.
#pragma once

#include <sstream>
#include <string>
#include <vector>

namespace cuboid {
namespace internal {

template <typename T>
void Print(std::ostream& out, const T& value) {
  out << value;
}

template <typename T>
void Print(std::ostream& out, const std::vector<T>& values) {
  out << '[';
  for (size_t i = 0; i < values.size(); ++i) out << (i > 0 ? "," : "") << values[i];
  out << ']';
}

}  // namespace internal

// Joins its arguments as a stream prints them. A vector prints as [1,2,3].
template <typename... Parts>
std::string StrCat(const Parts&... parts) {
  std::ostringstream out;
  (internal::Print(out, parts), ...);
  return out.str();
}

}  // namespace cuboid
