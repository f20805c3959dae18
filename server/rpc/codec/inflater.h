// Undoes gzip or deflate a little at a time. gRPC would do it all at once, and check the size last.
#pragma once

#include <cstdint>
#include <memory>

#include "server/rpc/codec/wire.h"

namespace cuboid::server {

// Whether a client has sent the message through gzip or deflate.
bool IsCompressed(const Rope& message);

class Inflater {
 public:
  Inflater(const Rope& message, int64_t max_bytes);
  ~Inflater();

  // Inflates up to 64 KiB, and returns whether the message has ended. Throws RESOURCE_EXHAUSTED
  // once it passes `max_bytes`, and INVALID_ARGUMENT if it is damaged.
  bool Step();

  int64_t inflated_bytes() const;
  // All that it will hold after the next step.
  int64_t memory_bytes() const;
  // Once it has ended.
  Rope result() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cuboid::server
