#include "server/rpc/codec/inflater.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <deque>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/status.h"
#include "server/schedule/error_text.h"

namespace cuboid::server {
namespace {

constexpr int kStepBytes = 64 << 10;
// What a block takes besides its bytes, which counts if a message has many tiny streams.
constexpr int64_t kBlockOverheadBytes = 96;

}  // namespace

bool IsCompressed(const Rope& message) {
  // As a protobuf tag, gzip's first byte is invalid, and zlib's is a field that no request has.
  const std::byte first = message.size() > 0 ? message.PieceAt(0)[0] : std::byte{0};
  return first == std::byte{0x1f} || first == std::byte{0x78};
}

struct Inflater::State {
  State(Rope message, int64_t limit) : compressed(std::move(message)), max_bytes(limit) {
    constexpr int kEitherHeader = 32;
    if (inflateInit2(&zlib, MAX_WBITS + kEitherHeader) != Z_OK) throw std::bad_alloc();
  }
  ~State() { inflateEnd(&zlib); }

  const Rope compressed;
  const int64_t max_bytes;
  int64_t position = 0;
  z_stream zlib = {};
  std::shared_ptr<std::deque<std::string>> blocks = std::make_shared<std::deque<std::string>>();
  int64_t bytes = 0;
};

Inflater::Inflater(const Rope& message, int64_t max_bytes)
    : state_(std::make_unique<State>(message, max_bytes)) {}

Inflater::~Inflater() = default;

bool Inflater::Step() {
  const Rope& compressed = state_->compressed;
  Bytes input =
      state_->position < compressed.size() ? compressed.PieceAt(state_->position) : Bytes();
  input = input.first(std::min<size_t>(input.size(), kStepBytes));
  std::array<char, kStepBytes> block;
  z_stream& zlib = state_->zlib;
  zlib.next_in = reinterpret_cast<Bytef*>(const_cast<std::byte*>(input.data()));
  zlib.avail_in = static_cast<uInt>(input.size());
  zlib.next_out = reinterpret_cast<Bytef*>(block.data());
  zlib.avail_out = block.size();
  // A message that is cut short, and so has no checksum, gives Z_BUF_ERROR.
  const int outcome = inflate(&zlib, Z_NO_FLUSH);
  Require(outcome == Z_OK || outcome == Z_STREAM_END, "the compressed message is damaged");
  state_->position += std::ssize(input) - zlib.avail_in;
  const int64_t size = kStepBytes - zlib.avail_out;
  state_->bytes += size;
  if (state_->bytes > state_->max_bytes) {
    Fail(StatusCode::kResourceExhausted, "the compressed message holds more than the ",
         ReadableBytes(state_->max_bytes),
         " that one may (--max-message-size, by default a quarter of --memory-limit)");
  }
  if (size > 0) state_->blocks->emplace_back(block.data(), size);
  if (outcome != Z_STREAM_END) return false;
  // gzip allows one stream after another.
  inflateReset(&zlib);
  return state_->position == compressed.size();
}

int64_t Inflater::inflated_bytes() const { return state_->bytes; }

// zlib's window, its output buffer and the next block are a step's size at most.
int64_t Inflater::memory_bytes() const {
  return state_->compressed.size() + state_->bytes + int64_t{3} * kStepBytes +
         std::ssize(*state_->blocks) * kBlockOverheadBytes;
}

Rope Inflater::result() const {
  std::vector<Bytes> pieces;
  pieces.reserve(state_->blocks->size());
  for (const std::string& block : *state_->blocks)
    pieces.push_back(std::as_bytes(std::span(block)));
  return {std::move(pieces), state_->blocks};
}

}  // namespace cuboid::server
