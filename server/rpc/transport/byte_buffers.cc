#include "server/rpc/transport/byte_buffers.h"

#include <memory>
#include <utility>
#include <vector>

#include "kernels/base/status.h"

namespace cuboid::server {

Rope TakeRope(grpc::ByteBuffer& buffer) {
  // The buffer must drop the last references. Freeing received bytes can wake gRPC's memory quota,
  // which needs a context that a ByteBuffer's destructor sets up and a Slice's does not.
  struct Received {
    grpc::ByteBuffer buffer;
    std::vector<grpc::Slice> slices;
  };
  const auto received = std::make_shared<Received>();
  received->buffer.Swap(&buffer);
  if (!received->buffer.Dump(&received->slices).ok()) {
    Fail(StatusCode::kInternal, "cannot read the message");
  }
  std::vector<Bytes> pieces;
  pieces.reserve(received->slices.size());
  for (const grpc::Slice& slice : received->slices) {
    pieces.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
  }
  return {std::move(pieces), received};
}

grpc::ByteBuffer ToByteBuffer(const Outgoing& message) {
  using Owner = std::shared_ptr<const void>;
  std::vector<grpc::Slice> slices;
  for (const Outgoing::Part& part : message.parts()) {
    slices.emplace_back(part.encoded);
    if (part.data.empty()) continue;
    slices.emplace_back(
        const_cast<std::byte*>(part.data.data()), part.data.size(),
        [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(message.memory()));
  }
  return {slices.data(), slices.size()};
}

}  // namespace cuboid::server
