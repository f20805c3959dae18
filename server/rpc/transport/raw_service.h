// Registers methods with gRPC as two-way streams of raw bytes, whatever their declared form.
//
// This is the one use of gRPC's internals, and it does what generated code does. The public ways
// fall short: generated classes read a unary request before the server can refuse it, and the
// methods of a generic service are missing from reflection's list.
#pragma once

#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>

#include "server/rpc/call.h"

namespace cuboid::server {

class RawService final : public grpc::Service {
 public:
  // The methods must outlive it.
  explicit RawService(const server::Service& methods) {
    for (int i = 0; i < std::ssize(methods); ++i) {
      AddMethod(new grpc::internal::RpcServiceMethod(
          methods[i].path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRaw(i);
    }
  }
  using grpc::Service::RequestAsyncBidiStreaming;
};

}  // namespace cuboid::server
