#include "server/rpc/transport/inflation.h"

#include <algorithm>
#include <utility>

#include "server/schedule/error_text.h"

namespace cuboid::server {

// Each is a kind of its own, so that they take turns.
Inflation::Inflation(Scheduler& inflaters, Scheduler& requests, std::unique_ptr<Inflater> inflater,
                     int64_t covered_bytes, Done done)
    : Activity(inflaters, {.kind = reinterpret_cast<size_t>(inflater.get())}),
      reservation_(requests),
      inflater_(std::move(inflater)),
      covered_bytes_(covered_bytes),
      done_(std::move(done)) {}

Activity::Next Inflation::Advance(const Team& team) noexcept {
  Rope message;
  std::optional<Error> failure;
  try {
    team.CheckCancelled();
    const int64_t bytes = inflater_->memory_bytes();
    if (!reservation_.TryResize(std::max<int64_t>(bytes - covered_bytes_, 0))) {
      Fail(StatusCode::kResourceExhausted, "the server has no room to inflate a message beyond ",
           ReadableBytes(bytes), "; retry later, or raise --memory-limit");
    }
    if (!inflater_->Step()) return {Next::kContinue};
    message = inflater_->result();
  } catch (const std::exception& exception) {
    failure = AsError(exception);
  }
  inflater_.reset();
  std::exchange(done_, nullptr)(std::move(message), std::move(failure));
  return {Next::kSucceeded};
}

}  // namespace cuboid::server
