#include "server/schedule/scheduler.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <set>
#include <utility>

#include "kernels/base/shape.h"

namespace cuboid::server {
namespace {

constexpr auto kQuickQuantum = std::chrono::microseconds(200);
constexpr auto kIdleAfter = std::chrono::minutes(1);
// A message or a plan this small may wait even when all memory is reserved: the transport's share
// covers it.
constexpr int64_t kAlwaysHeld = int64_t{64} << 10;
// What a request of unknown size reserves for each other that is arriving, and at most.
constexpr int64_t kBlindStepBytes = int64_t{512} << 10;
constexpr int64_t kMaxBlindBytes = int64_t{8} << 20;
// So many tasks of one kind keep a worker busy while their clients send and read.
constexpr int kAdmittedPerWorker = 4;

Error QueueFull(int max_queue) {
  return {StatusCode::kResourceExhausted,
          StrCat("the server is busy and its queue of ", max_queue,
                 " requests is full; retry later, or raise --max-queue")};
}

Error NoRoomToWait(int64_t bytes, int64_t reserved, int64_t capacity) {
  return {StatusCode::kResourceExhausted,
          StrCat("the server is busy and has no room for a request of ", ReadableBytes(bytes), ": ",
                 ReadableBytes(reserved), " of ", ReadableBytes(capacity),
                 " are in use; retry later, or raise --memory-limit")};
}

int64_t Milliseconds(Clock::duration time) {
  return std::max<int64_t>(std::chrono::ceil<std::chrono::milliseconds>(time).count(), 0);
}

}  // namespace

std::string ReadableBytes(int64_t bytes) {
  if (bytes < 1024) return StrCat(bytes, " bytes");
  constexpr std::array kUnits = {" KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  size_t unit = 0;
  double value = static_cast<double>(bytes) / 1024;
  for (; value >= 1024; value /= 1024) ++unit;
  return StrCat(std::fixed, std::setprecision(1), value, kUnits[unit]);
}

Error AsError(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const Error*>(&exception)) return *error;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) {
    return {StatusCode::kResourceExhausted, "the server ran out of memory"};
  }
  return {StatusCode::kInternal, exception.what()};
}

Task::~Task() { scheduler_.KeepOnly(*this, 0); }

Reservation::~Reservation() {
  Yield();
  const std::scoped_lock lock(scheduler_.mutex_);
  scheduler_.AdmitLocked();
}

std::optional<Error> Reservation::HoldPlace(int64_t bytes, const std::optional<Demand>& flood) {
  Scheduler& scheduler = scheduler_;
  const std::scoped_lock lock(scheduler.mutex_);
  if (scheduler.OverflowLocked() + scheduler.places_held_ > 0) {
    return QueueFull(scheduler.options_.max_queue);
  }
  // Nothing says that this one is large, but the more arrive at once, the more a mistake would
  // cost.
  if (bytes <= kSmallRequestBytes) {
    bytes = std::clamp(scheduler.places_held_ * kBlindStepBytes, bytes, kMaxBlindBytes);
  }
  // A flood's messages would otherwise fill the memory, and push out the caches that serve it.
  const int64_t limit = flood ? scheduler.capacity() / 4 * 3 : scheduler.common_capacity();
  // With nothing else reserved, a guess that is too high must not keep every request out.
  if (scheduler.reserved_ > 0 && scheduler.reserved_ + bytes > limit) {
    return NoRoomToWait(bytes, scheduler.reserved_, scheduler.capacity());
  }
  if (flood) {
    scheduler.queue_.Add(ticket_.emplace(RunQueue::Ticket{nullptr, *flood}));
    if (std::optional<Error> late = scheduler.LatenessLocked(*ticket_, Clock::now())) {
      scheduler.queue_.Remove(*ticket_, RunQueue::Ending::kOther);
      ticket_.reset();
      return late;
    }
  }
  has_place_ = true;
  ++scheduler.places_held_;
  scheduler.reserved_ += bytes - std::exchange(bytes_, bytes);
  return std::nullopt;
}

bool Reservation::TryResize(int64_t bytes) {
  const std::scoped_lock lock(scheduler_.mutex_);
  const int64_t growth = bytes - bytes_;
  if (growth > 0 && scheduler_.reserved_ + growth > scheduler_.common_capacity()) return false;
  scheduler_.reserved_ += growth;
  bytes_ = bytes;
  return true;
}

void Reservation::Yield() {
  const std::scoped_lock lock(scheduler_.mutex_);
  scheduler_.reserved_ -= std::exchange(bytes_, 0);
  if (std::exchange(has_place_, false)) --scheduler_.places_held_;
  if (ticket_) scheduler_.queue_.Remove(*ticket_, RunQueue::Ending::kOther);
  ticket_.reset();
}

Scheduler::Scheduler(SchedulerOptions options)
    : options_(std::move(options)), queue_(options_.workers) {
  for (int i = 0; i < options_.workers; ++i) workers_.emplace_back([this] { Work(); });
}

Scheduler::~Scheduler() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    const Error reason(StatusCode::kUnavailable, "the server is shutting down");
    for (const auto& entry : tasks_) CancelLocked(*entry.first, reason);
  }
  work_available_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Scheduler::Submit(std::shared_ptr<Task> task, int64_t held_bytes, bool quick) {
  {
    std::unique_lock lock(mutex_);
    RequireRoomLocked(task->ticket_.demand);
    if (held_bytes > kAlwaysHeld && reserved_ + held_bytes > LimitFor(*task, held_bytes)) {
      throw NoRoomToWait(held_bytes, reserved_, capacity());
    }
    task->queued_since_ = Clock::now();
    queue_.Add(task->ticket_);
    if (const std::optional<Error> late = LatenessLocked(task->ticket_, task->queued_since_)) {
      queue_.Remove(task->ticket_, RunQueue::Ending::kOther);
      throw Error(*late);
    }
    ReserveLocked(*task, held_bytes);
    MakeReadyLocked(*task);
    Task* const key = task.get();
    tasks_.emplace(key, std::move(task));
    if (quick && queue_.ready() == 1) {
      RunNext(lock, 1, kQuickQuantum);
      if (queue_.ready() == 0) return;
    }
  }
  work_available_.notify_one();
}

void Scheduler::Wake(Task& task) {
  {
    const std::scoped_lock lock(mutex_);
    task.woken_ = task.state_ == Task::State::kRunning;
    if (task.state_ != Task::State::kAsleep && task.state_ != Task::State::kAsleepInQueue) return;
    task.queued_since_ = Clock::now();
    MakeReadyLocked(task);
  }
  work_available_.notify_one();
}

void Scheduler::Cancel(Task& task, const Error& reason) {
  const std::scoped_lock lock(mutex_);
  CancelLocked(task, reason);
  AdmitLocked();
}

bool Scheduler::TryReserve(Task& task, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (reserved_ + bytes > common_capacity()) return false;
  ReserveLocked(task, task.reserved_ + bytes);
  return true;
}

void Scheduler::Share(Task& task, const void* object, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (!sharers_.contains(object)) {
    if (bytes > kAlwaysHeld && reserved_ + bytes > capacity()) {
      throw NoRoomToWait(bytes, reserved_, capacity());
    }
    reserved_ += bytes;
  }
  ++sharers_[object];
  task.shared_ = object;
  task.shared_bytes_ = bytes;
}

void Scheduler::KeepOnly(Task& task, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (const void* const object = std::exchange(task.shared_, nullptr)) {
    if (task.jumped_queue_) reserved_by_jumpers_ -= task.shared_bytes_;
    if (--sharers_[object] == 0) {
      sharers_.erase(object);
      reserved_ -= task.shared_bytes_;
    }
  }
  ReserveLocked(task, std::min(task.reserved_, bytes));
  AdmitLocked();
}

bool Scheduler::TrySetAside(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > set_aside_ && reserved_ + bytes - set_aside_ > common_capacity()) return false;
  if (set_aside_.exchange(bytes) != bytes) AdmitLocked();
  return true;
}

Scheduler::Load Scheduler::load() const {
  const std::scoped_lock lock(mutex_);
  const int64_t queued = queue_.ready() + std::ssize(waiting_) + asleep_in_queue_;
  return {.queued = queued,
          .active = std::ssize(tasks_) - queued,
          .reserved_bytes = reserved_,
          .waiting_for_memory = std::ssize(waiting_)};
}

void Scheduler::Work() {
  pthread_setname_np(pthread_self(), options_.name);
  const auto has_work = [this] { return stopping_ || queue_.ready() > 0; };
  std::unique_lock lock(mutex_);
  while (true) {
    if (!work_available_.wait_for(lock, kIdleAfter, has_work)) {
      if (tasks_.empty() && options_.on_idle) {
        lock.unlock();
        options_.on_idle();
        lock.lock();
      }
      work_available_.wait(lock, has_work);
    }
    if (queue_.ready() == 0) return;
    RunNext(lock, options_.threads_per_worker, kQuantum);
  }
}

void Scheduler::RunNext(std::unique_lock<std::mutex>& lock, int threads, Clock::duration quantum) {
  Task& task = *queue_.Pop().task;
  const Clock::time_point start = Clock::now();
  task.state_ = Task::State::kRunning;
  task.woken_ = false;
  task.time_queued_ += start - task.queued_since_;
  if (!task.cancelled_) {
    if (const std::optional<Error> late = LatenessLocked(task.ticket_, start))
      CancelLocked(task, *late);
  }
  ++running_;
  lock.unlock();
  const Task::Next next = RunTurn(task, threads, quantum);
  lock.lock();
  task.queued_since_ = Clock::now();
  queue_.EndTurn(task.ticket_, task.queued_since_ - start);
  --running_;

  if (next.kind == Task::Next::kSucceeded || next.kind == Task::Next::kFailed) {
    using enum RunQueue::Ending;
    const bool expired =
        task.cancelled_ && task.cancellation_->code() == StatusCode::kDeadlineExceeded;
    const RunQueue::Ending failure = expired ? kExpired : kOther;
    queue_.Remove(task.ticket_, next.kind == Task::Next::kSucceeded ? kSucceeded : failure);
    task.state_ = Task::State::kFinished;
    if (const size_t kind = task.ticket_.demand.kind; task.admitted_) {
      if (--admitted_[kind] == 0) admitted_.erase(kind);
      AdmitLocked();
    }
    std::shared_ptr<Task> finished = std::move(tasks_.extract(&task).mapped());
    lock.unlock();
    finished.reset();
    lock.lock();
  } else if (task.cancelled_ || next.kind == Task::Next::kContinue ||
             (next.kind != Task::Next::kWaitForMemory && task.woken_)) {
    MakeReadyLocked(task);
  } else if (next.kind == Task::Next::kWaitForMemory) {
    WaitForMemoryLocked(task, next.bytes);
  } else {
    const bool in_queue = next.kind == Task::Next::kWaitInQueue;
    task.state_ = in_queue ? Task::State::kAsleepInQueue : Task::State::kAsleep;
    if (in_queue) ++asleep_in_queue_;
    task.ticket_.asleep = true;
  }
}

Task::Next Scheduler::RunTurn(Task& task, int threads, Clock::duration quantum) {
  const Team team = {threads, &task.cancelled_};
  const Clock::time_point end = Clock::now() + quantum;
  while (true) {
    Task::Next next = task.Advance(team);
    if (next.kind == Task::Next::kWaitForMemory) {
      // With nobody to overtake, a task that fits keeps its turn.
      const std::scoped_lock lock(mutex_);
      if (waiting_.empty() && FitsLocked(task, next.bytes)) {
        GrantLocked(task, next.bytes);
        next.kind = Task::Next::kContinue;
      }
    }
    if (next.kind != Task::Next::kContinue || Clock::now() >= end) return next;
  }
}

int64_t Scheduler::OverflowLocked() const {
  return running_ + queue_.ready() + std::ssize(waiting_) + asleep_in_queue_ + 1 -
         options_.workers - options_.max_queue;
}

// A full queue takes as many small tasks again, but only a quarter of those from one kind. So a
// flood cannot shut out the small requests of another kind, even if its own are small.
void Scheduler::RequireRoomLocked(const Demand& demand) const {
  const int64_t overflow = OverflowLocked();
  if (overflow <= 0 || (demand.is_small && overflow <= options_.max_queue &&
                        queue_.CountOf(demand.kind) < CeilDiv(options_.max_queue, 4))) {
    return;
  }
  throw QueueFull(options_.max_queue);
}

// One that needs nearly all of the memory has to take the small tasks' part too.
int64_t Scheduler::LimitFor(const Task& task, int64_t bytes) const {
  const int64_t needs = bytes + task.shared_bytes_;
  const bool small = task.ticket_.demand.is_small && needs <= options_.kept_for_small;
  return small || needs > common_capacity() ? capacity() : common_capacity();
}

std::optional<Error> Scheduler::LatenessLocked(const RunQueue::Ticket& ticket,
                                               Clock::time_point now) {
  const std::optional<Clock::duration> needed = queue_.WouldBeLate(ticket, now);
  if (!needed) return std::nullopt;
  return Error(StatusCode::kResourceExhausted,
               StrCat("the server is busy and would miss this request's deadline: it needs about ",
                      Milliseconds(*needed), " ms with the work ahead of it, and ",
                      Milliseconds(ticket.demand.deadline - now),
                      " ms are left; retry later, or allow more time"));
}

void Scheduler::MakeReadyLocked(Task& task) {
  if (task.state_ == Task::State::kAsleepInQueue) --asleep_in_queue_;
  task.state_ = Task::State::kReady;
  queue_.Push(task.ticket_, /*urgent=*/task.cancelled_);
}

void Scheduler::CancelLocked(Task& task, const Error& reason) {
  if (task.cancelled_) return;
  task.cancellation_ = std::make_unique<Error>(reason);
  task.cancelled_ = true;
  if (task.state_ == Task::State::kWaitingForMemory) {
    waiting_.remove(&task);
  } else if (task.state_ == Task::State::kAsleep) {
    task.queued_since_ = Clock::now();
  } else if (task.state_ != Task::State::kReady && task.state_ != Task::State::kAsleepInQueue) {
    return;
  }
  MakeReadyLocked(task);
  work_available_.notify_one();
}

void Scheduler::WaitForMemoryLocked(Task& task, int64_t bytes) {
  task.state_ = Task::State::kWaitingForMemory;
  task.wanted_ = bytes;
  waiting_.push_back(&task);
  AdmitLocked();
  if (std::ssize(waiting_) > options_.max_queue) {
    CancelLocked(*waiting_.back(), QueueFull(options_.max_queue));
  }
}

// More of a kind that already fills the workers would only wait, in memory that is better left to
// the caches and to other kinds.
bool Scheduler::FitsLocked(const Task& task, int64_t bytes) const {
  const auto others = admitted_.find(task.ticket_.demand.kind);
  const bool crowded =
      others != admitted_.end() && others->second >= kAdmittedPerWorker * options_.workers;
  return reserved_ - task.reserved_ + bytes <= (crowded ? capacity() / 2 : LimitFor(task, bytes));
}

void Scheduler::GrantLocked(Task& task, int64_t bytes) {
  ReserveLocked(task, bytes);
  if (!std::exchange(task.admitted_, true)) ++admitted_[task.ticket_.demand.kind];
}

// Oldest first. A later task may jump the queue only into memory that the oldest will not need,
// so small requests pass a large one without ever delaying it.
void Scheduler::AdmitLocked() {
  if (waiting_.empty()) return;
  const auto needs = [](const Task& task) { return task.wanted_ + task.shared_bytes_; };
  for (auto position = waiting_.begin(); position != waiting_.end();) {
    Task& task = **position;
    const bool jumps = position != waiting_.begin();
    if (!FitsLocked(task, task.wanted_) ||
        (jumps && reserved_by_jumpers_ + needs(task) + needs(*waiting_.front()) >
                      LimitFor(task, task.wanted_))) {
      ++position;
      continue;
    }
    GrantLocked(task, task.wanted_);
    task.jumped_queue_ = jumps;
    if (jumps) reserved_by_jumpers_ += needs(task);
    position = waiting_.erase(position);
    MakeReadyLocked(task);
    work_available_.notify_one();
  }

  // Waiting tasks hold their own messages and plans. The newest go if those would keep the oldest
  // out for ever, and the oldest itself if a model that was loaded meanwhile has taken its room.
  int64_t committed = 0;
  int64_t room = 0;
  std::set<const void*> counted;
  for (auto position = waiting_.begin(); position != waiting_.end();) {
    const bool oldest = position == waiting_.begin();
    Task& task = **position++;
    if (oldest) room = LimitFor(task, task.wanted_);
    const int64_t bytes = (oldest ? task.wanted_ : task.reserved_) +
                          (counted.contains(task.shared_) ? 0 : task.shared_bytes_);
    if (committed + bytes <= room) {
      committed += bytes;
      counted.insert(task.shared_);
    } else {
      CancelLocked(task, NoRoomToWait(task.wanted_, reserved_, room));
    }
  }
}

void Scheduler::ReserveLocked(Task& task, int64_t bytes) {
  reserved_ += bytes - task.reserved_;
  if (task.jumped_queue_) reserved_by_jumpers_ += bytes - task.reserved_;
  task.reserved_ = bytes;
}

}  // namespace cuboid::server
