// Compresses a reply as it leaves.
#pragma once

#include <zlib.h>

#include <string>
#include <string_view>

#include "server/rpc/http/heads.h"

namespace cuboid::server {

// Fast, and small enough for a connection's share of the memory: about 40 KiB.
class Deflater {
 public:
  explicit Deflater(Coding coding);
  Deflater(const Deflater&) = delete;
  Deflater& operator=(const Deflater&) = delete;
  ~Deflater() { deflateEnd(&stream_); }

  // Appends what is ready to `compressed`.
  void Add(std::string_view plain, bool is_last, std::string& compressed);

 private:
  z_stream stream_ = {};
};

}  // namespace cuboid::server
