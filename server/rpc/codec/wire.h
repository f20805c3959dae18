// Protobuf messages whose tensor data stays where it is: in the transport's buffers on the way in,
// and in the engine's on the way out. Protobuf's own classes see only the small remainder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/base/parallel.h"

namespace google::protobuf {
class MessageLite;
}

namespace cuboid::server {

// The most that a message may hold besides tensor data. Parsed, it can take fifty times as much.
inline constexpr int64_t kMaxEnvelopeBytes = int64_t{64} << 10;

// The low three bits of a field's tag, as protobuf's encoding defines them. The rest is its number.
enum class WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
inline WireType TypeOfTag(uint32_t tag) { return static_cast<WireType>(tag & 7); }
inline int FieldOfTag(uint32_t tag) { return static_cast<int>(tag >> 3); }

using Bytes = std::span<const std::byte>;

// Read-only bytes in pieces. Copies and parts share the pieces and keep their owner alive.
class Rope {
 public:
  Rope() = default;
  Rope(std::vector<Bytes> pieces, std::shared_ptr<const void> owner);

  int64_t size() const { return size_; }
  Rope Part(int64_t offset, int64_t size) const;
  // The bytes that lie together from `offset`, which must be less than the size.
  Bytes PieceAt(int64_t offset) const;
  void CopyTo(std::byte* target) const;
  void CopyTo(const Team& team, std::byte* target) const;

 private:
  struct Shared {
    std::vector<Bytes> pieces;
    std::vector<int64_t> ends;
    std::shared_ptr<const void> owner;
  };
  std::shared_ptr<const Shared> shared_;
  int64_t begin_ = 0;
  int64_t size_ = 0;
};

// Takes one message apart. All its methods throw INVALID_ARGUMENT for a malformed message, or one
// with more than kMaxEnvelopeBytes outside the fields that are taken.
class MessageSplitter {
 public:
  // Sees each length-delimited field, and returns true to take it.
  using Taker = std::function<bool(int field, const Rope& value)>;

  // Merges the fields that are not taken into `rest`. `take` may call this for a nested message.
  void Split(const Rope& message, google::protobuf::MessageLite& rest, const Taker& take = nullptr);

 private:
  int64_t envelope_bytes_ = 0;
};

// A message to send, built by appending fields.
class Outgoing {
 public:
  // Encoded bytes, and then data that lives in `memory`.
  struct Part {
    std::string encoded;
    Bytes data;
  };

  Outgoing() = default;
  explicit Outgoing(const google::protobuf::MessageLite& fields,
                    std::shared_ptr<const void> memory = nullptr);

  void AppendFields(const google::protobuf::MessageLite& fields);
  void AppendBytes(int field, Bytes data);
  // The nested message's data must live in this one's memory.
  void AppendMessage(int field, const Outgoing& nested);

  const std::vector<Part>& parts() const { return parts_; }
  const std::shared_ptr<const void>& memory() const { return memory_; }
  int64_t size() const;

 private:
  void AppendPrefix(int field, int64_t size);
  void Append(std::string_view encoded, Bytes data);

  std::vector<Part> parts_;
  std::shared_ptr<const void> memory_;
};

}  // namespace cuboid::server
