// The requests of a load test, ready to send over either service, and their expected replies.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "client/client.h"
#include "client/load/generator.h"

namespace cuboid::client {

enum class Api { kStream, kOip };

class Workload {
 public:
  Workload(const ClientOptions& client, CallOptions call, Api api, int connections, bool check);
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  ~Workload();

  // Reads the inputs into memory and makes one call, whose failure it throws. That call's reply is
  // the one that later ones are checked against.
  void Add(const Request& request);

  // Thread-safe. Calls take turns among the connections and among the requests.
  Outcome TimeOneCall(int64_t number) const;

  // Tensor data in one call.
  int64_t request_bytes() const { return request_bytes_; }
  int64_t reply_bytes() const { return reply_bytes_; }

 private:
  struct Variant;

  Result Send(const Variant& variant, size_t connection, const RunOptions& options) const;

  CallOptions call_;
  bool check_;
  // Only the one for the chosen service is filled.
  std::vector<Client> stream_clients_;
  std::vector<std::unique_ptr<Connection>> oip_connections_;
  std::vector<std::unique_ptr<Variant>> variants_;
  int64_t request_bytes_ = 0;
  int64_t reply_bytes_ = 0;
};

}  // namespace cuboid::client
