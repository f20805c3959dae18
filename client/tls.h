// A channel's credentials. gRPC reports any flaw in them as "empty address list", so the files are
// checked here first.
#pragma once

#include <grpcpp/security/credentials.h>

#include <memory>

#include "client/client.h"

namespace cuboid::client {

bool UsesTls(const ClientOptions& options);

// Throws INVALID_ARGUMENT, naming the file that cannot serve its purpose.
std::shared_ptr<grpc::ChannelCredentials> Credentials(const ClientOptions& options);

}  // namespace cuboid::client
