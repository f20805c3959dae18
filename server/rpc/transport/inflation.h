// Inflates a large compressed message in steps, away from the network threads and within the memory
// that requests may reserve.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "server/rpc/codec/inflater.h"
#include "server/schedule/scheduler.h"

namespace cuboid::server {

class Inflation final : public Activity {
 public:
  // Called once, with the message or else with why there is none. Its memory stays reserved until
  // ReleaseMemory.
  using Done = std::function<void(Rope message, std::optional<Error> failure)>;

  // It runs on `inflaters`, and reserves from `requests` what it takes beyond `covered_bytes`.
  Inflation(Scheduler& inflaters, Scheduler& requests, std::unique_ptr<Inflater> inflater,
            int64_t covered_bytes, Done done);

  Next Advance(const Team& team) noexcept override;
  void ReleaseMemory() { reservation_.TryResize(0); }

 private:
  Reservation reservation_;
  std::unique_ptr<Inflater> inflater_;
  const int64_t covered_bytes_;
  Done done_;
};

}  // namespace cuboid::server
