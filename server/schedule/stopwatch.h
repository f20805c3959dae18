// Measures a scope.
#pragma once

#include "server/schedule/run_queue.h"

namespace cuboid::server {

// Adds its own lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(Clock::duration& total) : total_(total) {}
  ~Stopwatch() { total_ += Clock::now() - start_; }

 private:
  Clock::duration& total_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace cuboid::server
