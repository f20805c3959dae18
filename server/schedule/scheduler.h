// Shares a few permanent workers and a fixed amount of memory among tasks that advance in steps.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "kernels/base/parallel.h"
#include "kernels/base/status.h"
#include "server/schedule/run_queue.h"

namespace cuboid::server {

// For messages: "1.5 MiB".
std::string ReadableBytes(int64_t bytes);

// The exception itself if it is an Error, and otherwise the nearest status.
Error AsError(const std::exception& exception);

class Scheduler;

// Its memory stays reserved until it is destroyed, so whatever outlives its last step can hold it.
class Task {
 public:
  struct Next {
    enum Kind { kContinue, kWaitForWake, kWaitForMemory, kSucceeded, kFailed };
    Kind kind;
    // For kWaitForMemory: what the task needs in all, including what it holds already.
    int64_t bytes = 0;
  };

  explicit Task(Scheduler& scheduler, const Demand& demand = {})
      : scheduler_(scheduler), ticket_{this, demand} {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task();

  // Does one short step on a worker. Once the team is cancelled, it has to finish.
  virtual Next Advance(const Team& team) noexcept = 0;

 protected:
  // These two are for Advance. The second is the reason for a cancelled team.
  Clock::duration time_queued() const { return time_queued_; }
  const Error& cancellation() const { return *cancellation_; }

 private:
  friend class Scheduler;
  enum class State { kNew, kReady, kRunning, kAsleep, kWaitingForMemory, kFinished };

  Scheduler& scheduler_;
  std::atomic<bool> cancelled_ = false;
  // The rest belongs to the scheduler's mutex.
  std::unique_ptr<Error> cancellation_;
  State state_ = State::kNew;
  bool woken_ = false;
  bool admitted_ = false;
  bool jumped_queue_ = false;
  int64_t reserved_ = 0;
  int64_t wanted_ = 0;
  const void* shared_ = nullptr;
  int64_t shared_bytes_ = 0;
  RunQueue::Ticket ticket_;
  Clock::time_point queued_since_;
  Clock::duration time_queued_{};
};

struct SchedulerOptions {
  int workers = 1;
  int threads_per_worker = 1;
  // How many tasks may wait for a worker or for memory.
  int max_queue = 128;
  // The memory that tasks may reserve. It changes as models come and go.
  std::function<int64_t()> capacity;
  // Called once when the workers have had nothing to do for a minute. Optional.
  std::function<void()> on_idle;
};

// Thread-safe. Only workers and Submit call into a task, and never with a lock held, so the other
// methods may be called from anywhere, a destructor included.
class Scheduler {
 public:
  struct Load {
    int64_t queued = 0;
    int64_t active = 0;
    int64_t reserved_bytes = 0;
  };

  explicit Scheduler(SchedulerOptions options);
  // Cancels the tasks that are left and waits for them.
  ~Scheduler();

  // Throws RESOURCE_EXHAUSTED if the queue is full.
  void RequireRoomInQueue() const;
  // Queues a task that holds `held_bytes` already, or throws RESOURCE_EXHAUSTED. One that would
  // miss its deadline is refused here, or cancelled when its turn comes.
  // A task that is known to be `quick` takes its first turn on the calling thread, alone, if no
  // other is waiting: waking a worker would take longer than the work.
  void Submit(std::shared_ptr<Task> task, int64_t held_bytes, bool quick = false);
  // Ends a kWaitForWake, or the next one if the task is running.
  void Wake(Task& task);
  // The task goes to the front of the queue, to finish. The first reason counts.
  void Cancel(Task& task, const Error& reason);

  // Adds to the task's reservation if there is room now.
  bool TryReserve(Task& task, int64_t bytes);
  // Reserves the memory of an object that other tasks may hold too, once for all of them, or throws
  // RESOURCE_EXHAUSTED. A task may have one such object.
  void Share(Task& task, const void* object, int64_t bytes);
  // Gives back the task's shared object, and all of its own reservation beyond `bytes`.
  void KeepOnly(Task& task, int64_t bytes);

  Load load() const;
  int64_t capacity() const { return options_.capacity(); }
  int workers() const { return options_.workers; }
  int threads_per_worker() const { return options_.threads_per_worker; }

 private:
  void Work();
  void RunNext(std::unique_lock<std::mutex>& lock, int threads, Clock::duration quantum);
  Task::Next RunTurn(Task& task, int threads, Clock::duration quantum);
  void RequireRoomLocked() const;
  std::optional<Error> LatenessLocked(const Task& task, Clock::time_point now);
  void MakeReadyLocked(Task& task);
  void CancelLocked(Task& task, const Error& reason);
  void WaitForMemoryLocked(Task& task, int64_t bytes);
  bool FitsLocked(const Task& task, int64_t bytes) const;
  void GrantLocked(Task& task, int64_t bytes);
  void AdmitLocked();
  void ReserveLocked(Task& task, int64_t bytes);

  const SchedulerOptions options_;
  mutable std::mutex mutex_;
  std::condition_variable work_available_;
  std::map<Task*, std::shared_ptr<Task>> tasks_;
  RunQueue queue_;
  std::list<Task*> waiting_;  // For memory, oldest first.
  std::map<const void*, int> sharers_;
  std::map<size_t, int> admitted_;  // For each kind, the unfinished tasks that have their memory.
  int running_ = 0;
  int64_t reserved_ = 0;
  int64_t reserved_by_jumpers_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace cuboid::server
