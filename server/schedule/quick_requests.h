// Remembers the small requests that took only microseconds, so that their repeats need no worker.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>

#include "server/schedule/job.h"

namespace cuboid::server {

// Thread-safe.
class QuickRequests {
 public:
  // A hash of all that decides a request's cost, or 0 for one that could never count as quick.
  static size_t KeyOf(const JobRequest& request);

  bool Contains(size_t key) const { return key != 0 && keys_[key % keys_.size()] == key; }
  void Observe(size_t key, const JobResult& result);

 private:
  std::array<std::atomic<size_t>, 251> keys_ = {};
};

}  // namespace cuboid::server
