#include "server/schedule/error_text.h"

#include <array>
#include <iomanip>
#include <new>

#include "kernels/base/text.h"

namespace cuboid::server {

std::string ReadableBytes(int64_t bytes) {
  if (bytes < 1024) return StrCat(bytes, " bytes");
  constexpr std::array kUnits = {" KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  size_t unit = 0;
  double value = static_cast<double>(bytes) / 1024;
  for (; value >= 1024; value /= 1024) ++unit;
  return StrCat(std::fixed, std::setprecision(1), value, kUnits[unit]);
}

Error AsError(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const Error*>(&exception)) return *error;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) {
    return {StatusCode::kResourceExhausted, "the server ran out of memory"};
  }
  return {StatusCode::kInternal, exception.what()};
}

}  // namespace cuboid::server
