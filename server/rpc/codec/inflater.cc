#include "server/rpc/codec/inflater.h"

#include <google/protobuf/io/gzip_stream.h>

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/status.h"
#include "server/rpc/codec/rope_stream.h"
#include "server/schedule/scheduler.h"

namespace cuboid::server {
namespace {

constexpr int kStepBytes = 64 << 10;

}  // namespace

bool IsCompressed(const Rope& message) {
  // As a protobuf tag, gzip's first byte is invalid, and zlib's is a field that no request has.
  const std::byte first = message.size() > 0 ? message.PieceAt(0)[0] : std::byte{0};
  return first == std::byte{0x1f} || first == std::byte{0x78};
}

struct Inflater::State {
  State(Rope message, int64_t limit) : compressed(std::move(message)), max_bytes(limit) {}

  const Rope compressed;
  const int64_t max_bytes;
  RopeStream stream{compressed};
  google::protobuf::io::GzipInputStream gzip{&stream, google::protobuf::io::GzipInputStream::AUTO,
                                             kStepBytes};
  std::shared_ptr<std::deque<std::string>> blocks = std::make_shared<std::deque<std::string>>();
  int64_t bytes = 0;
};

Inflater::Inflater(const Rope& message, int64_t max_bytes)
    : state_(std::make_unique<State>(message, max_bytes)) {}

Inflater::~Inflater() = default;

bool Inflater::Step() {
  const void* data = nullptr;
  int size = 0;
  if (!state_->gzip.Next(&data, &size)) {
    Require(state_->gzip.ZlibErrorCode() == Z_STREAM_END, "the compressed message is damaged");
    return true;
  }
  state_->bytes += size;
  if (state_->bytes > state_->max_bytes) {
    Fail(StatusCode::kResourceExhausted, "the compressed message holds more than the ",
         ReadableBytes(state_->max_bytes),
         " that one may (--max-message-size, by default a quarter of --memory-limit)");
  }
  if (size > 0) state_->blocks->emplace_back(static_cast<const char*>(data), size);
  return false;
}

int64_t Inflater::inflated_bytes() const { return state_->bytes; }

// zlib's window, its output buffer and the next block are a step's size at most.
int64_t Inflater::memory_bytes() const {
  return state_->compressed.size() + state_->bytes + int64_t{3} * kStepBytes;
}

Rope Inflater::result() const {
  std::vector<Bytes> pieces;
  pieces.reserve(state_->blocks->size());
  for (const std::string& block : *state_->blocks)
    pieces.push_back(std::as_bytes(std::span(block)));
  return {std::move(pieces), state_->blocks};
}

}  // namespace cuboid::server
