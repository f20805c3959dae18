#include "client/load/generator.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

#include "kernels/base/text.h"

namespace cuboid::client {
namespace {

using TimePoint = LoadClock::time_point;

float Milliseconds(LoadClock::duration duration) {
  return std::chrono::duration<float, std::milli>(duration).count();
}

class Generator {
 public:
  Generator(const Schedule& schedule, const std::stop_token& stop, Tally& tally)
      : schedule_(schedule), stop_(stop), tally_(tally), stage_{schedule} {}

  Stage Run(const std::function<Outcome(int64_t)>& call) {
    {
      std::vector<std::jthread> threads;
      // The threads wait for the lock, so the clock starts only once they all exist.
      const std::scoped_lock lock(mutex_);
      threads.reserve(schedule_.concurrency);
      for (int i = 0; i < schedule_.concurrency; ++i) threads.emplace_back([&] { Work(call); });
      begin_ = LoadClock::now() + ToDuration(schedule_.warmup_seconds);
      end_ = begin_ + ToDuration(schedule_.seconds);
    }
    if (stop_.stop_requested()) {
      const std::chrono::duration<double> measured = LoadClock::now() - begin_;
      stage_.schedule.seconds = std::clamp(measured.count(), 0.0, schedule_.seconds);
    }
    return std::move(stage_);
  }

 private:
  struct Slot {
    int64_t number;
    TimePoint due;
  };

  static LoadClock::duration ToDuration(double seconds) {
    return std::chrono::round<LoadClock::duration>(std::chrono::duration<double>(seconds));
  }

  void Work(const std::function<Outcome(int64_t)>& call) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any alarm;
    while (const std::optional<Slot> slot = NextSlot()) {
      if (schedule_.rate > 0) alarm.wait_until(lock, stop_, slot->due, [] { return false; });
      if (stop_.stop_requested()) return;
      const Outcome outcome = call(slot->number);
      if (!stop_.stop_requested()) Record(slot->due, LoadClock::now(), outcome);
    }
  }

  std::optional<Slot> NextSlot() {
    const std::scoped_lock lock(mutex_);
    const TimePoint now = LoadClock::now();
    // However long calls take, at least one is measured.
    const bool in_time = now < end_ || last_due_ < begin_;
    const auto take = [&](TimePoint due) { return Slot{calls_++, last_due_ = due}; };
    if (schedule_.rate == 0) return in_time ? std::optional(take(now)) : std::nullopt;
    while (!stop_.stop_requested()) {
      const TimePoint due = begin_ + ToDuration(gaps_ / schedule_.rate - schedule_.warmup_seconds);
      if (due >= end_) break;
      gaps_ += schedule_.poisson ? std::exponential_distribution<double>()(random_) : 1;
      if (now < end_ || (in_time && due >= begin_)) return take(due);
      if (due >= begin_) {
        Count(kNotSent, "--max-in-flight calls were still open when the time ran out");
      }
    }
    return std::nullopt;
  }

  void Record(TimePoint due, TimePoint ended, const Outcome& outcome) {
    const std::scoped_lock lock(mutex_);
    if (due >= begin_ || outcome.status == kWrongReply) Count(outcome.status, outcome.message);
    if (outcome.status != kOk || ended < begin_) return;
    stage_.samples.push_back({Milliseconds(due - begin_) / 1e3F, Milliseconds(ended - due),
                              Milliseconds(outcome.first_chunk - due),
                              Milliseconds(outcome.queue_time),
                              Milliseconds(outcome.compute_time)});
  }

  void Count(const std::string& status, const std::string& message) {
    ++stage_.counts[status];
    ++(status == kOk ? tally_.ok : tally_.failed);
    if (status != kOk) stage_.first_messages.try_emplace(status, message);
  }

  const Schedule& schedule_;
  const std::stop_token& stop_;
  Tally& tally_;

  std::mutex mutex_;
  TimePoint begin_;
  TimePoint end_;
  TimePoint last_due_;
  Stage stage_;
  int64_t calls_ = 0;
  double gaps_ = 0;  // From the first call to the next, in mean gaps.
  std::mt19937_64 random_{std::random_device()()};
};

}  // namespace

std::string Label(const Schedule& schedule) {
  if (schedule.rate == 0) return StrCat("concurrency ", schedule.concurrency);
  return StrCat(schedule.poisson ? "Poisson " : "rate ", schedule.rate, "/s");
}

Stage RunStage(const Schedule& schedule, const std::function<Outcome(int64_t)>& call,
               const std::stop_token& stop, Tally& tally) {
  return Generator(schedule, stop, tally).Run(call);
}

}  // namespace cuboid::client
