#include "server/rpc/http/rope_builder.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace cuboid::server {
namespace {

constexpr int64_t kLeastBlockBytes = int64_t{16} << 10;
constexpr int64_t kMostBlockBytes = int64_t{256} << 10;

}  // namespace

int64_t RopeBuilder::NextBlockBytes() const {
  const int64_t bytes = std::clamp(capacity_, kLeastBlockBytes, kMostBlockBytes);
  return total_ ? std::min(bytes, *total_ - capacity_) : bytes;
}

RopeBuilder::Room RopeBuilder::NextRoom() {
  if (size_ == capacity_) {
    const int64_t bytes = NextBlockBytes();
    blocks_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes));
    pieces_.emplace_back(blocks_.back().get(), bytes);
    capacity_ += bytes;
  }
  return {std::span(blocks_.back().get(), pieces_.back().size()).last(capacity_ - size_),
          blocks_.back()};
}

void RopeBuilder::Append(Bytes bytes) {
  while (!bytes.empty()) {
    const std::span<std::byte> room = NextRoom().bytes;
    const size_t count = std::min(room.size(), bytes.size());
    std::memcpy(room.data(), bytes.data(), count);
    Commit(static_cast<int64_t>(count));
    bytes = bytes.subspan(count);
  }
}

Rope RopeBuilder::Take() {
  // A job counts its message's size, so the last block may have no bytes to spare.
  if (size_ < capacity_) {
    const Block last = std::move(blocks_.back());
    const Bytes used = pieces_.back().first(pieces_.back().size() - (capacity_ - size_));
    blocks_.back() = std::make_unique_for_overwrite<std::byte[]>(used.size());
    std::memcpy(blocks_.back().get(), used.data(), used.size());
    pieces_.back() = {blocks_.back().get(), used.size()};
  }
  Rope rope(std::move(pieces_), std::make_shared<std::vector<Block>>(std::move(blocks_)));
  *this = RopeBuilder();
  return rope;
}

Rope RopeOf(std::string text) {
  const auto owner = std::make_shared<std::string>(std::move(text));
  return {{std::as_bytes(std::span(*owner))}, owner};
}

Rope RopeOf(Outgoing message) {
  const auto owner = std::make_shared<Outgoing>(std::move(message));
  std::vector<Bytes> pieces;
  for (const Outgoing::Part& part : owner->parts()) {
    pieces.push_back(std::as_bytes(std::span(part.encoded)));
    pieces.push_back(part.data);
  }
  return {std::move(pieces), owner};
}

Rope Joined(std::vector<Rope> ropes) {
  std::vector<Bytes> pieces;
  for (const Rope& rope : ropes) {
    for (int64_t done = 0; done < rope.size(); done += std::ssize(pieces.back())) {
      pieces.push_back(rope.PieceAt(done));
    }
  }
  return {std::move(pieces), std::make_shared<std::vector<Rope>>(std::move(ropes))};
}

std::string TextOf(const Rope& rope) {
  std::string text(rope.size(), '\0');
  rope.CopyTo(reinterpret_cast<std::byte*>(text.data()));
  return text;
}

std::string_view TextAt(const Rope& rope, int64_t offset, int64_t limit) {
  const Bytes piece = rope.PieceAt(offset);
  return std::string_view(reinterpret_cast<const char*>(piece.data()), piece.size())
      .substr(0, limit);
}

}  // namespace cuboid::server
