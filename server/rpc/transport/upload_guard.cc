#include "server/rpc/transport/upload_guard.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "kernels/base/box.h"
#include "server/schedule/error_text.h"

namespace cuboid::server {
namespace {

using std::chrono::milliseconds;

// The fastest that uploads and jobs together are taken to fill memory between two looks.
constexpr int64_t kBytesPerMillisecond = int64_t{8} << 20;
constexpr milliseconds kLongestPause(100);
// The transport's share of the memory covers so many calls that wait for their client.
constexpr int64_t kFreeIdleCalls = 128;

// What a connection has brought besides whole messages.
std::optional<int64_t> LooseBytes(const Connection& connection) {
  const std::optional<int64_t> read = connection.BytesRead();
  return read ? std::optional(*read - connection.message_bytes) : std::nullopt;
}

}  // namespace

UploadGuard::UploadGuard(Engine& engine, int64_t max_message_bytes)
    : engine_(engine),
      too_large_(StatusCode::kResourceExhausted,
                 StrCat("the messages that are arriving do not fit the server's ",
                        ReadableBytes(engine.memory().limit),
                        " (--memory-limit); one may be at most ", ReadableBytes(max_message_bytes),
                        ". Retry later, or use the streaming API, cuboid.v1.Inference/Run")),
      thread_([this] { Run(); }) {}

UploadGuard::~UploadGuard() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

UploadGuard::Handle UploadGuard::Add(Upload upload) {
  upload.loose_bytes_before = LooseBytes(*upload.connection);
  const std::scoped_lock lock(mutex_);
  was_used_ = true;
  if (std::exchange(parked_, false)) wake_.notify_one();
  return uploads_.insert(uploads_.end(), std::move(upload));
}

void UploadGuard::Remove(Handle handle) {
  const std::scoped_lock lock(mutex_);
  uploads_.erase(handle);
}

void UploadGuard::Run() {
  pthread_setname_np(pthread_self(), "cuboid-guard");
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    // Waking it for each of many brief reads would cost them more than these idle looks do.
    if (uploads_.empty() && !std::exchange(was_used_, false)) {
      parked_ = true;
      wake_.wait(lock, [this] { return !parked_ || stopping_; });
      continue;
    }
    lock.unlock();
    LookIfDue(Clock::now());
    lock.lock();
    wake_.wait_until(lock, next_look_.load(), [this] { return stopping_; });
  }
}

void UploadGuard::LookIfDue(Clock::time_point now) {
  if (now < next_look_.load()) return;
  // A reader that waits here for another's look does not make things worse meanwhile.
  const std::scoped_lock looking(look_mutex_);
  if (Clock::now() < next_look_.load()) return;
  int64_t room = engine_.MakeRoom();
  bool can_help = true;
  while (room < 0) {
    {
      const std::scoped_lock lock(mutex_);
      // Those that are left go on growing, so it frees more than is missing.
      int64_t freed = 0;
      while (freed < engine_.memory().transport / 2 - room) {
        const int64_t bytes = EndLargestLocked();
        if (bytes == 0) break;
        freed += bytes;
      }
      can_help = freed > 0 || EndIdleLocked();
    }
    // A call's memory takes a moment to come back, which is worth waiting for if there is time.
    if (!can_help || room > -engine_.memory().transport / 4) break;
    room = engine_.MakeRoom();
  }
  const milliseconds shortest(can_help ? 1 : 4);
  next_look_ =
      Clock::now() + std::clamp(milliseconds(room / kBytesPerMillisecond), shortest, kLongestPause);
}

// Bytes are counted by connection. Within one, the blame goes to the newest of the calls whose
// messages are most likely to be large.
int64_t UploadGuard::EndLargestLocked() {
  struct Suspects {
    Upload* oldest = nullptr;
    Upload* newest = nullptr;
    int64_t count = 0;
  };
  std::map<Connection*, Suspects> by_connection;
  for (Upload& upload : uploads_) {
    if (upload.ended) continue;
    Suspects& suspects = by_connection[upload.connection];
    if (suspects.oldest == nullptr || upload.expected < suspects.oldest->expected) {
      suspects = {&upload};
    }
    if (upload.expected > suspects.oldest->expected) continue;
    suspects.newest = &upload;
    ++suspects.count;
  }
  Upload* victim = nullptr;
  int64_t most = 0;
  for (const auto& [connection, suspects] : by_connection) {
    const std::optional<int64_t> before = suspects.oldest->loose_bytes_before;
    const std::optional<int64_t> now = LooseBytes(*connection);
    // A chunk of the usual size is part of its job's reservation.
    const int64_t harmless = suspects.oldest->expected == Expected::kChunk
                                 ? suspects.count * 2 * kChunkBytes
                                 : 2 * kSmallRequestBytes;
    const int64_t bytes = before && now
                              ? *now - *before - harmless
                              : (engine_.UploadsTakeMemory() ? engine_.memory().transport : 0);
    if (bytes <= most) continue;
    most = bytes;
    victim = suspects.newest;
  }
  if (victim == nullptr) return 0;
  victim->ended = true;
  victim->end(too_large_);
  return CeilDiv(most, by_connection[victim->connection].count);
}

// Thousands of calls that send nothing fill the memory too.
bool UploadGuard::EndIdleLocked() {
  const auto is_idle = [](const Upload& upload) {
    return !upload.ended && upload.expected != Expected::kChunk;
  };
  int64_t surplus = (std::count_if(uploads_.begin(), uploads_.end(), is_idle) - kFreeIdleCalls) / 8;
  if (surplus <= 0) return false;
  const Error reason(StatusCode::kResourceExhausted,
                     "the server has no memory for so many calls that send nothing; retry later, "
                     "or raise --memory-limit");
  for (Upload& upload : uploads_) {
    if (!is_idle(upload)) continue;
    upload.ended = true;
    upload.end(reason);
    if (--surplus == 0) break;
  }
  return true;
}

}  // namespace cuboid::server
