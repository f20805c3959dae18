#include "client/unary_call.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/proto_buffer_reader.h>

namespace cuboid::client {

grpc::ByteBuffer Serialize(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

void ParseReply(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& reply) {
  if (grpc::ProtoBufferReader reader(&bytes);
      !reader.status().ok() || !reply.ParseFromZeroCopyStream(&reader)) {
    Fail(StatusCode::kDataLoss, "the server's reply is not a ", reply.GetTypeName());
  }
  bytes.Clear();
}

grpc::ByteBuffer UnaryCallOfBytes(const Connection& connection, const std::string& method,
                                  const grpc::ByteBuffer& request, const CallOptions& options) {
  grpc::ByteBuffer reply;
  connection.Retry(options, [&](grpc::ClientContext& context) {
    grpc::CompletionQueue queue;
    const auto call =
        grpc::GenericStub(connection.channel()).PrepareUnaryCall(&context, method, request, &queue);
    call->StartCall();
    grpc::Status status;
    call->Finish(&reply, &status, &status);
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    return status;
  });
  return reply;
}

}  // namespace cuboid::client
