// Decides when calls are made, and times them.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <vector>

namespace cuboid::client {

using LoadClock = std::chrono::steady_clock;

// Beside gRPC's status names.
inline constexpr const char* kOk = "OK";
inline constexpr const char* kWrongReply = "WRONG_REPLY";
inline constexpr const char* kNotSent = "NOT_SENT";

struct Schedule {
  // Calls per second in an open loop. With 0 the loop is closed: each reply starts the next call.
  double rate = 0;
  bool poisson = false;
  // The calls in flight in a closed loop, and their limit in an open one.
  int concurrency = 256;
  double warmup_seconds = 1;
  double seconds = 10;
};

// "concurrency 4", "rate 20/s".
std::string Label(const Schedule& schedule);

struct Outcome {
  std::string status = kOk;
  std::string message;
  LoadClock::time_point first_chunk;
  std::chrono::microseconds queue_time{0};
  std::chrono::microseconds compute_time{0};
};

// Of a call that succeeded. In an open loop, times count from when the call was due, so that a
// server which holds up the generator is charged for the wait.
struct Sample {
  float start_seconds;  // From the end of the warm-up, so negative within it.
  float latency_ms;
  float first_chunk_ms;
  float queue_ms;
  float compute_ms;
};

struct Stage {
  // Its `seconds` are fewer than planned if the stage was stopped.
  Schedule schedule;
  // The calls that ended after the warm-up.
  std::vector<Sample> samples;
  // By status, the calls that were due after the warm-up. A wrong reply counts at any time.
  std::map<std::string, int64_t> counts;
  std::map<std::string, std::string> first_messages;
};

// For another thread to watch.
struct Tally {
  std::atomic<int64_t> ok = 0;
  std::atomic<int64_t> failed = 0;
};

// `call` gets the number of each call, runs on many threads at once, and must not throw.
Stage RunStage(const Schedule& schedule, const std::function<Outcome(int64_t)>& call,
               const std::stop_token& stop, Tally& tally);

}  // namespace cuboid::client
