// The gRPC server: a port, and a few threads that move messages.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/rpc/call.h"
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

class Transport {
 public:
  // Starts serving. Throws UNAVAILABLE if it cannot listen.
  Transport(const TransportOptions& options, const std::vector<Service>& services, Engine& engine);
  // Ends the calls that are left with UNAVAILABLE.
  ~Transport();

  int port() const;

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace cuboid::server
