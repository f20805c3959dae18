// What all network threads share in order to take messages in safely.
#pragma once

#include <cstdint>
#include <limits>

#include "server/rpc/transport/acceptor.h"
#include "server/rpc/transport/intake.h"
#include "server/rpc/transport/transport.h"
#include "server/rpc/transport/upload_guard.h"
#include "server/schedule/engine.h"

namespace cuboid::server {

struct Reception {
  const TransportOptions options;
  Engine& engine;
  Acceptor acceptor{options.address, !options.tls_certificate.empty(), engine};
  Intake intake{engine.scheduler()};
  UploadGuard guard{engine, options.max_message_bytes};
  // Its queue is bounded by the memory that each Inflation reserves from the engine.
  Scheduler inflaters{{.name = "cuboid-inflate",
                       .workers = options.threads,
                       .max_queue = std::numeric_limits<int>::max(),
                       .capacity = [] { return int64_t{0}; }}};
};

}  // namespace cuboid::server
