// The service grpc.health.v1. gRPC's own runs on its callback threads, which would compete for the
// network.
#pragma once

#include "server/rpc/backend.h"
#include "server/rpc/call.h"

namespace cuboid::server {

Service HealthService(Backend& backend);

}  // namespace cuboid::server
