// The line that `cuboid run` shows while it waits: how far the call has come, and the time left.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

#include "client/client.h"

namespace cuboid::client {

// Thread-safe.
class ProgressBar {
 public:
  void Update(const Progress& progress);
  void UpdateWindows(int64_t done, int64_t total);
  std::string Text() const;

 private:
  using Clock = std::chrono::steady_clock;

  // One measure of the work. Its rate counts from its first advance, not from the call's start.
  struct Count {
    int64_t done = 0;
    int64_t total = 0;
    int64_t first_done = 0;
    Clock::time_point first_time;

    void Set(int64_t new_done, int64_t new_total);
    std::string Bar(const std::string& amount, const std::string& elapsed) const;
  };

  mutable std::mutex mutex_;
  Clock::time_point start_ = Clock::now();
  Count sent_;
  Count received_;
  Count windows_;
};

}  // namespace cuboid::client
