// Converts between gRPC's messages and the server's, without copying their bytes.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include "server/rpc/codec/wire.h"

namespace cuboid::server {

// Empties the buffer. The rope may be freed on any thread.
Rope TakeRope(grpc::ByteBuffer& buffer);

grpc::ByteBuffer ToByteBuffer(const Outgoing& message);

}  // namespace cuboid::server
