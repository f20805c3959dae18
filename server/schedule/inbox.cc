#include "server/schedule/inbox.h"

#include <algorithm>
#include <utility>

namespace cuboid::server {
namespace {

// The smallest chunk can keep one of the transport's read buffers alive.
constexpr int64_t kLeastHeld = int64_t{64} << 10;

}  // namespace

void Inbox::Expect(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  expected_ = bytes;
}

bool Inbox::Put(InputChunk chunk, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (ended_) return false;
  received_ += bytes;
  Require(received_ <= expected_, "the chunks repeat elements: they hold more than the inputs' ",
          expected_, " bytes");
  if (bytes > 0) {
    held_ += chunks_.emplace_back(std::move(chunk), std::max(bytes, kLeastHeld)).second;
    starved_since_.reset();
  }
  paused_ = !HasRoomLocked();
  return !paused_;
}

void Inbox::End() {
  const std::scoped_lock lock(mutex_);
  ended_ = true;
}

void Inbox::Discard() {
  const std::scoped_lock lock(mutex_);
  ended_ = true;
  chunks_.clear();
  starved_since_.reset();
}

Inbox::Taken Inbox::Take() {
  const std::scoped_lock lock(mutex_);
  if (chunks_.empty()) {
    Require(!ended_ && received_ < expected_, "the upload ended with elements missing: ", received_,
            " of ", expected_, " bytes came");
    if (!starved_since_) starved_since_ = Clock::now();
    return {};
  }
  Taken taken = {std::move(chunks_.front().first)};
  held_ -= chunks_.front().second;
  chunks_.pop_front();
  taken.wants_more = paused_ && HasRoomLocked();
  if (taken.wants_more) paused_ = false;
  return taken;
}

bool Inbox::drained() const {
  const std::scoped_lock lock(mutex_);
  return received_ == expected_ && chunks_.empty();
}

Clock::duration Inbox::time_starved() const {
  const std::scoped_lock lock(mutex_);
  return starved_since_ ? Clock::now() - *starved_since_ : Clock::duration();
}

}  // namespace cuboid::server
