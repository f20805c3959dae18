// Makes text from clients and from files safe to put in a reply or in the log.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace cuboid::server {

// Longer text is cut. gRPC allows 8 KiB of trailers, and may write a byte as three.
inline constexpr size_t kMaxTextBytes = 2000;

// As a JSON string, in ASCII.
std::string Quoted(std::string_view text);

// As valid UTF-8.
std::string Presentable(std::string_view text);

}  // namespace cuboid::server
