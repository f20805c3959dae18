// The gRPC server: a port, and a few threads that move messages.
#pragma once

#include <memory>
#include <vector>

#include "server/rpc/call.h"
#include "server/rpc/transport/reception.h"

namespace cuboid::server {

class Transport {
 public:
  // Serves the connections that the reception's acceptor brings. Throws UNAVAILABLE if it cannot
  // listen.
  Transport(const std::vector<Service>& services, Reception& reception);
  // Ends the calls that are left with UNAVAILABLE.
  ~Transport();

  int port() const;

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace cuboid::server
