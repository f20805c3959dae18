// The table of all gRPC methods, and what serves each.
#pragma once

#include <vector>

#include "server/rpc/backend.h"
#include "server/rpc/call.h"

namespace cuboid::server {

// Both protocols, and gRPC's health service.
std::vector<Service> MakeServices(Backend& backend);

// The Open Inference Protocol's methods, for its REST form.
Service MakeHttpService(Backend& backend);

}  // namespace cuboid::server
