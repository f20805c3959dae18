// Counts the requests of both services, for Prometheus and for the ModelStatistics call.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "kernels/base/status.h"
#include "server/schedule/engine.h"
#include "server/schedule/job.h"

namespace cuboid::server {

// "RESOURCE_EXHAUSTED".
const char* Name(StatusCode code);

// Its labels come from a fixed list or from the model directory, never from a client.
struct RequestRecord {
  const char* service = "";
  // Empty until the model has been found.
  std::string model;
  std::string version;
  StatusCode code = StatusCode::kOk;
  JobTimes times;
  Clock::duration total{};
  int64_t received_bytes = 0;
  int64_t sent_bytes = 0;
};

struct ModelTotals {
  int64_t last_ms = 0;  // Since the epoch.
  int64_t successes = 0;
  int64_t failures = 0;
  Clock::duration success_time{};
  Clock::duration failure_time{};
  JobTimes times;  // Of the successes.
};

// Thread-safe.
class Metrics {
 public:
  explicit Metrics(Engine& engine);
  ~Metrics();

  // Serves /metrics on HOST:PORT and returns the port. Throws UNAVAILABLE if it cannot.
  int Expose(const std::string& address);

  void Record(const RequestRecord& record);
  ModelTotals Totals(const std::string& model, const std::string& version) const;

 private:
  struct Prometheus;

  Engine& engine_;
  std::unique_ptr<Prometheus> prometheus_;  // Null unless exposed.
  mutable std::mutex mutex_;
  std::map<std::pair<std::string, std::string>, ModelTotals> totals_;
};

}  // namespace cuboid::server
