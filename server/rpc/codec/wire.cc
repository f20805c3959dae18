#include "server/rpc/codec/wire.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/gzip_stream.h>
#include <google/protobuf/message_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <utility>

#include "kernels/base/shape.h"
#include "kernels/base/status.h"
#include "server/rpc/codec/rope_stream.h"
#include "server/schedule/scheduler.h"

namespace cuboid::server {
namespace {

namespace io = google::protobuf::io;
using WireFormat = google::protobuf::internal::WireFormatLite;

// Below this, copying data into a message is cheaper than referring to it.
constexpr size_t kReferencedFrom = 2048;
constexpr int64_t kCopyTaskBytes = int64_t{2} << 20;

std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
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
    const WireFormat::WireType type = WireFormat::GetTagWireType(tag);
    require_well_formed(tag != 0 && type != WireFormat::WIRETYPE_START_GROUP);
    int size = 0;
    const bool delimited = type == WireFormat::WIRETYPE_LENGTH_DELIMITED;
    require_well_formed(delimited ? reader.ReadVarintSizeAsInt(&size) && reader.Skip(size)
                                  : WireFormat::SkipField(&reader, tag));
    const int64_t end = reader.CurrentPosition();
    const bool taken = delimited && take &&
                       take(WireFormat::GetTagFieldNumber(tag), message.Part(end - size, size));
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

bool IsCompressed(const Rope& message) {
  // As a protobuf tag, gzip's first byte is invalid, and zlib's is a field that no request has.
  const std::byte first = message.size() > 0 ? message.PieceAt(0)[0] : std::byte{0};
  return first == std::byte{0x1f} || first == std::byte{0x78};
}

Rope Inflate(const Rope& message, int64_t max_bytes) {
  RopeStream stream(message);
  io::GzipInputStream inflater(&stream);
  const auto blocks = std::make_shared<std::deque<std::string>>();
  std::vector<Bytes> pieces;
  int64_t total = 0;
  const void* data = nullptr;
  for (int size = 0; inflater.Next(&data, &size);) {
    if ((total += size) > max_bytes) {
      Fail(StatusCode::kResourceExhausted, "the compressed message holds more than the ",
           ReadableBytes(max_bytes),
           " that there is room for; raise --max-message-size or --memory-limit");
    }
    if (size == 0) continue;
    const std::string& block = blocks->emplace_back(static_cast<const char*>(data), size);
    pieces.push_back(std::as_bytes(std::span(block)));
  }
  Require(inflater.ZlibErrorCode() == Z_STREAM_END, "the compressed message is damaged");
  return {std::move(pieces), blocks};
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
      size,
      WireFormat::WriteTagToArray(field, WireFormat::WIRETYPE_LENGTH_DELIMITED, prefix.data()));
  Append(AsText(std::as_bytes(std::span(prefix).first(end - prefix.data()))), {});
}

void Outgoing::Append(std::string_view encoded, Bytes data) {
  if (parts_.empty() || !parts_.back().data.empty()) parts_.emplace_back();
  parts_.back().encoded += encoded;
  parts_.back().data = data;
}

}  // namespace cuboid::server
