// What the handlers of all calls share.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "server/models/repository.h"
#include "server/rpc/call.h"
#include "server/rpc/metrics.h"
#include "server/schedule/engine.h"

namespace cuboid::server {

struct Backend {
  // Throws UNAUTHENTICATED unless the call has one of the tokens, or there are none.
  void Authenticate(const Call& call) const;

  // What readiness checks report.
  bool ready() const { return !draining && !(strict_readiness && repository.HasBrokenModel()); }

  Repository& repository;
  Engine& engine;
  Metrics& metrics;
  // Runs the calls that read the model directory, away from the network and the compute workers.
  Scheduler& disk;
  std::vector<std::string> tokens;
  int64_t max_message_bytes;
  Clock::duration stall_timeout;
  bool strict_readiness;

  // Set at shutdown: new work is refused, and health checks say so.
  std::atomic<bool> draining = false;
  std::atomic<int64_t> inference_calls = 0;
};

// Both protocols, and gRPC's health service.
std::vector<Service> MakeServices(Backend& backend);

}  // namespace cuboid::server
