// Turns the server's flags into the options of its parts, with defaults that suit the machine.
#pragma once

#include "server/models/repository.h"
#include "server/rpc/server.h"
#include "server/rpc/transport/reception.h"
#include "server/schedule/engine.h"

namespace cuboid::server {

struct Settings {
  int threads;
  EngineOptions engine;
  RepositoryOptions repository;
  TransportOptions transport;
  Clock::duration grace_period;
};

// Throws an Error that names the flag if they cannot work.
Settings Resolve(const ServerOptions& options);

}  // namespace cuboid::server
