// A unary call that needs only its messages, and no generated stub.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <string>

#include "client/connection.h"

namespace cuboid::client {

template <typename Response, typename Message>
Response UnaryCall(const Connection& connection, const std::string& method, const Message& request,
                   const CallOptions& options) {
  Response response;
  connection.Call(options, [&](grpc::ClientContext& context) {
    grpc::CompletionQueue queue;
    const auto call = grpc::TemplatedGenericStub<Message, Response>(connection.channel())
                          .PrepareUnaryCall(&context, method, request, &queue);
    call->StartCall();
    grpc::Status status;
    call->Finish(&response, &status, &status);
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    return status;
  });
  return response;
}

}  // namespace cuboid::client
