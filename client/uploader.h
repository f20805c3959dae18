// Encodes a request as the messages of a stream.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <deque>

#include "client/client.h"
#include "cuboid/v1/cuboid.pb.h"

namespace cuboid::client {

// A message may point into the request's tensors or into this object, so its write must complete
// before the next message is made.
class Uploader {
 public:
  explicit Uploader(const Request& request);

  // The first message. Small inputs ride in it.
  grpc::ByteBuffer Header(const RunOptions& options);
  // Takes the boxes and their order from the server.
  void Follow(const v1::Acceptance& acceptance);
  bool has_chunk() const { return !uploads_.empty(); }
  grpc::ByteBuffer NextChunk();

  int64_t encoded_bytes() const { return encoded_bytes_; }
  int64_t total_bytes() const { return total_bytes_; }

 private:
  struct Upload {
    uint32_t tensor;
    BoxGrid grid;
    int64_t next = 0;
  };

  const Request& request_;
  std::deque<Upload> uploads_;
  Buffer staging_;
  int64_t encoded_bytes_ = 0;
  int64_t total_bytes_ = 0;
};

}  // namespace cuboid::client
