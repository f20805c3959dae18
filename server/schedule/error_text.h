// Puts sizes and exceptions into the form in which a client reads them.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include "kernels/base/status.h"

namespace cuboid::server {

// For messages: "1.5 MiB".
std::string ReadableBytes(int64_t bytes);

// The exception itself if it is an Error, and otherwise the nearest status.
Error AsError(const std::exception& exception);

}  // namespace cuboid::server
