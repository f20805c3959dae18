// The few chunks that have been read from the network and not yet fed to their job.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>

#include "server/schedule/job.h"

namespace cuboid::server {

// Thread-safe.
class Inbox {
 public:
  // It stops asking for chunks once it holds this much.
  static constexpr int64_t kFullBytes = 2 * kChunkBytes;

  struct Taken {
    std::optional<InputChunk> chunk;
    // Whether the inbox had stopped asking, and now has room.
    bool wants_more = false;
  };

  // Sets how many bytes are to come in all.
  void Expect(int64_t bytes);
  // Returns whether it wants another. Throws INVALID_ARGUMENT for more than was expected.
  bool Put(InputChunk chunk, int64_t bytes);
  void End();
  // Drops what it holds, and whatever comes later.
  void Discard();

  // Throws INVALID_ARGUMENT if there is no chunk and none will come.
  Taken Take();
  // Whether all that was expected has been taken.
  bool drained() const;
  Clock::duration time_starved() const;

 private:
  bool HasRoomLocked() const { return !ended_ && received_ < expected_ && held_ < kFullBytes; }

  mutable std::mutex mutex_;
  std::deque<std::pair<InputChunk, int64_t>> chunks_;
  int64_t expected_ = 0;
  int64_t received_ = 0;
  int64_t held_ = 0;
  bool paused_ = false;
  bool ended_ = false;
  std::optional<Clock::time_point> starved_since_;
};

}  // namespace cuboid::server
