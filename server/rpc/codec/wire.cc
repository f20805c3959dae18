#include "server/rpc/codec/wire.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message_lite.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/base/shape.h"
#include "kernels/base/status.h"
#include "server/rpc/codec/rope_stream.h"

namespace cuboid::server {
namespace {

namespace io = google::protobuf::io;

// Below this, copying data into a message is cheaper than referring to it.
constexpr size_t kReferencedFrom = 2048;
constexpr int64_t kCopyTaskBytes = int64_t{2} << 20;

std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Skips a value that has no length before it. Groups, which no message has, count as malformed.
bool SkipNumber(io::CodedInputStream& reader, WireType type) {
  uint64_t value = 0;
  if (type == WireType::kVarint) return reader.ReadVarint64(&value);
  return (type == WireType::kFixed32 && reader.Skip(4)) ||
         (type == WireType::kFixed64 && reader.Skip(8));
}

}  // namespace

Rope::Rope(std::vector<Bytes> pieces, std::shared_ptr<const void> owner) {
  auto shared = std::make_shared<Shared>(Shared{std::move(pieces), {}, std::move(owner)});
  shared->ends.reserve(shared->pieces.size());
  for (const Bytes& piece : shared->pieces) shared->ends.push_back(size_ += std::ssize(piece));
  shared_ = std::move(shared);
}

Rope Rope::Part(int64_t offset, int64_t size) const {
  Rope part = *this;
  part.begin_ += offset;
  part.size_ = size;
  return part;
}

Bytes Rope::PieceAt(int64_t offset) const {
  const std::vector<int64_t>& ends = shared_->ends;
  const auto end = std::upper_bound(ends.begin(), ends.end(), begin_ + offset);
  const Bytes tail = shared_->pieces[end - ends.begin()].last(*end - begin_ - offset);
  return tail.first(std::min<int64_t>(std::ssize(tail), size_ - offset));
}

void Rope::CopyTo(std::byte* target) const {
  for (int64_t done = 0; done < size_;) {
    const Bytes piece = PieceAt(done);
    std::memcpy(target + done, piece.data(), piece.size());
    done += std::ssize(piece);
  }
}

void Rope::CopyTo(const Team& team, std::byte* target) const {
  ParallelFor(team, CeilDiv(size_, kCopyTaskBytes), [&](int64_t task, int /*thread*/) {
    const int64_t offset = task * kCopyTaskBytes;
    Part(offset, std::min(kCopyTaskBytes, size_ - offset)).CopyTo(target + offset);
  });
}

void MessageSplitter::Split(const Rope& message, google::protobuf::MessageLite& rest,
                            const Taker& take) {
  const auto require_well_formed = [&rest](bool condition) {
    if (condition) return;
    Fail(StatusCode::kInvalidArgument, "the message is not a valid ", rest.GetTypeName());
  };
  RopeStream stream(message);
  io::CodedInputStream reader(&stream);
  std::string kept;
  while (reader.CurrentPosition() < message.size()) {
    const int64_t begin = reader.CurrentPosition();
    const uint32_t tag = reader.ReadTag();
    const WireType type = TypeOfTag(tag);
    require_well_formed(FieldOfTag(tag) != 0);
    int size = 0;
    const bool delimited = type == WireType::kDelimited;
    require_well_formed(delimited ? reader.ReadVarintSizeAsInt(&size) && reader.Skip(size)
                                  : SkipNumber(reader, type));
    const int64_t end = reader.CurrentPosition();
    const bool taken = delimited && take && take(FieldOfTag(tag), message.Part(end - size, size));
    envelope_bytes_ += end - begin - (taken ? size : 0);
    Require(envelope_bytes_ <= kMaxEnvelopeBytes, "a message may hold at most ", kMaxEnvelopeBytes,
            " bytes besides its tensors' elements");
    if (taken) continue;
    const size_t before = kept.size();
    kept.resize(before + end - begin);
    message.Part(begin, end - begin).CopyTo(reinterpret_cast<std::byte*>(&kept[before]));
  }
  require_well_formed(rest.MergeFromString(kept));
}

Outgoing::Outgoing(const google::protobuf::MessageLite& fields, std::shared_ptr<const void> memory)
    : parts_{{fields.SerializeAsString(), {}}}, memory_(std::move(memory)) {}

void Outgoing::AppendFields(const google::protobuf::MessageLite& fields) {
  Append(fields.SerializeAsString(), {});
}

void Outgoing::AppendBytes(int field, Bytes data) {
  AppendPrefix(field, std::ssize(data));
  if (data.size() < kReferencedFrom) {
    Append(AsText(data), {});
  } else {
    Append({}, data);
  }
}

void Outgoing::AppendMessage(int field, const Outgoing& nested) {
  AppendPrefix(field, nested.size());
  for (const Part& part : nested.parts_) Append(part.encoded, part.data);
}

int64_t Outgoing::size() const {
  int64_t size = 0;
  for (const Part& part : parts_) size += std::ssize(part.encoded) + std::ssize(part.data);
  return size;
}

void Outgoing::AppendPrefix(int field, int64_t size) {
  std::array<uint8_t, 16> prefix = {};
  const uint8_t* const end = io::CodedOutputStream::WriteVarint64ToArray(
      size, io::CodedOutputStream::WriteTagToArray(
                field << 3 | static_cast<int>(WireType::kDelimited), prefix.data()));
  Append(AsText(std::as_bytes(std::span(prefix).first(end - prefix.data()))), {});
}

void Outgoing::Append(std::string_view encoded, Bytes data) {
  if (parts_.empty() || !parts_.back().data.empty()) parts_.emplace_back();
  parts_.back().encoded += encoded;
  parts_.back().data = data;
}

}  // namespace cuboid::server
