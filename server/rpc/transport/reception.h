// What all network threads share in order to take messages in safely.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "server/rpc/transport/acceptor.h"
#include "server/rpc/transport/intake.h"
#include "server/rpc/transport/upload_guard.h"
#include "server/schedule/engine.h"

namespace cuboid::server {

struct TransportOptions {
  std::string address;
  // PEM text. TLS is on with a certificate, and mutual with a client CA.
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_client_ca;
  int threads = 1;
  int64_t max_message_bytes = 0;
  Clock::duration stall_timeout{};
  // Zero for no limit.
  Clock::duration max_connection_age{};
};

struct Reception {
  static constexpr int64_t kLeastPatienceShare = 15;

  // How long a client that holds memory may stall, while so many requests wait for some.
  Clock::duration Patience(int64_t waiting) const {
    return options.stall_timeout / std::min(waiting + 1, kLeastPatienceShare);
  }

  const TransportOptions options;
  Engine& engine;
  Acceptor acceptor{!options.tls_certificate.empty(), engine};
  Intake intake{engine.scheduler()};
  UploadGuard guard{engine, options.max_message_bytes};
  // It also converts and compresses large HTTP bodies. Its queue is bounded by the memory that each
  // of them has reserved from the engine.
  Scheduler inflaters{{.name = "cuboid-inflate",
                       .workers = options.threads,
                       .max_queue = std::numeric_limits<int>::max(),
                       .capacity = [] { return int64_t{0}; }}};
};

}  // namespace cuboid::server
