// Calls that need only their messages, and no generated stub.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>

#include <string>

#include "client/connection.h"

namespace cuboid::client {

grpc::ByteBuffer Serialize(const google::protobuf::MessageLite& message);
// Empties `bytes`. Throws DATA_LOSS unless they hold a message of the reply's type.
void ParseReply(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& reply);

grpc::ByteBuffer UnaryCallOfBytes(const Connection& connection, const std::string& method,
                                  const grpc::ByteBuffer& request, const CallOptions& options);

template <typename Response>
Response UnaryCall(const Connection& connection, const std::string& method,
                   const grpc::ByteBuffer& request, const CallOptions& options) {
  grpc::ByteBuffer bytes = UnaryCallOfBytes(connection, method, request, options);
  Response response;
  ParseReply(bytes, response);
  return response;
}

}  // namespace cuboid::client
