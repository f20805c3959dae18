#include "server/rpc/http/deflater.h"

#include <array>
#include <new>

namespace cuboid::server {

Deflater::Deflater(Coding coding) {
  constexpr int kWindowBits = 12;
  constexpr int kWithGzipHeader = 16;
  constexpr int kMemoryLevel = 5;
  if (deflateInit2(&stream_, Z_BEST_SPEED, Z_DEFLATED,
                   kWindowBits + (coding == Coding::kGzip ? kWithGzipHeader : 0), kMemoryLevel,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
}

void Deflater::Add(std::string_view plain, bool is_last, std::string& compressed) {
  stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(plain.data()));
  stream_.avail_in = static_cast<uInt>(plain.size());
  do {
    std::array<char, 4096> block;
    stream_.next_out = reinterpret_cast<Bytef*>(block.data());
    stream_.avail_out = block.size();
    deflate(&stream_, is_last ? Z_FINISH : Z_NO_FLUSH);
    compressed.append(block.data(), block.size() - stream_.avail_out);
  } while (stream_.avail_out == 0);
}

}  // namespace cuboid::server
