// Lets protobuf's readers walk a Rope.
#pragma once

#include <google/protobuf/io/zero_copy_stream.h>

#include <algorithm>
#include <cstdint>

#include "server/rpc/codec/wire.h"

namespace cuboid::server {

class RopeStream final : public google::protobuf::io::ZeroCopyInputStream {
 public:
  explicit RopeStream(const Rope& rope) : rope_(rope) {}

  bool Next(const void** data, int* size) override {
    if (position_ == rope_.size()) return false;
    const Bytes piece = rope_.PieceAt(position_);
    *data = piece.data();
    *size = static_cast<int>(piece.size());
    position_ += *size;
    return true;
  }
  void BackUp(int count) override { position_ -= count; }
  bool Skip(int count) override {
    const bool inside = position_ + count <= rope_.size();
    position_ = std::min(position_ + count, rope_.size());
    return inside;
  }
  int64_t ByteCount() const override { return position_; }

 private:
  const Rope& rope_;
  int64_t position_ = 0;
};

}  // namespace cuboid::server
