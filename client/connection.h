// A gRPC channel with its credentials, and the rule for starting a call over.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/status.h>

#include <functional>
#include <memory>

#include "client/client.h"

namespace cuboid::client {

class Connection {
 public:
  explicit Connection(ClientOptions options);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // Calls `attempt` with a fresh context, again if the server went away, and throws its failure.
  void Retry(const CallOptions& options,
             const std::function<grpc::Status(grpc::ClientContext&)>& attempt) const;

 private:
  ClientOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace cuboid::client
