// Makes ropes out of bytes that come a few at a time, and out of other ropes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/rpc/codec/wire.h"

namespace cuboid::server {

// Takes memory block by block, so bytes that are announced and never come cost little.
class RopeBuilder {
 public:
  struct Room {
    std::span<std::byte> bytes;
    std::shared_ptr<const void> owner;
  };

  // No more than `total` bytes may be added, if it is known.
  explicit RopeBuilder(std::optional<int64_t> total = std::nullopt) : total_(total) {}

  // Where the next bytes go. Commit says how many went there.
  Room NextRoom();
  void Commit(int64_t bytes) { size_ += bytes; }
  void Append(Bytes bytes);

  int64_t size() const { return size_; }
  // What it holds once NextRoom has been called.
  int64_t memory_bytes() const { return capacity_ + (size_ == capacity_ ? NextBlockBytes() : 0); }
  // Leaves it empty.
  Rope Take();

 private:
  using Block = std::shared_ptr<std::byte[]>;

  int64_t NextBlockBytes() const;

  std::optional<int64_t> total_;
  std::vector<Block> blocks_;
  std::vector<Bytes> pieces_;
  int64_t size_ = 0;
  int64_t capacity_ = 0;
};

Rope RopeOf(std::string text);
Rope RopeOf(Outgoing message);
Rope Joined(std::vector<Rope> ropes);

std::string TextOf(const Rope& rope);
// At most `limit` bytes that lie together from `offset`, which must be less than the size.
std::string_view TextAt(const Rope& rope, int64_t offset, int64_t limit);

}  // namespace cuboid::server
