// The order of turns and the refusal of late work, on a simulated clock.

#include "server/schedule/run_queue.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

namespace cuboid::server {
namespace {

using namespace std::chrono_literals;

// One worker that treats its queue as the scheduler does.
struct Simulation {
  enum class Outcome { kPending, kServed, kRefused, kExpired };
  struct Request : RunQueue::Ticket {
    Clock::duration cost{};
    Outcome outcome = Outcome::kPending;
    Clock::time_point ended;
  };

  Request& Submit(size_t kind, Clock::duration cost, Clock::duration timeout = 24h) {
    Request& request = requests.emplace_back();
    request.demand = {kind, static_cast<double>(cost / 1us), now + timeout};
    request.cost = cost * slowness;
    queue.Add(request);
    queue.WouldBeLate(request, now) ? End(request, Outcome::kRefused) : queue.Push(request);
    return request;
  }

  void Turn() {
    auto& request = static_cast<Request&>(queue.Pop());
    const bool expired = now >= request.demand.deadline;
    if (expired || queue.WouldBeLate(request, now)) {
      queue.EndTurn(request, {});
      return End(request, expired ? Outcome::kExpired : Outcome::kRefused);
    }
    const auto spent = std::min<Clock::duration>(kQuantum, request.cost - request.spent);
    now += spent;
    queue.EndTurn(request, spent);
    if (request.spent < request.cost) return queue.Push(request);
    End(request, now <= request.demand.deadline ? Outcome::kServed : Outcome::kExpired);
  }

  void RunUntil(Clock::time_point time) {
    while (queue.ready() > 0 && now < time) Turn();
    now = std::max(now, time);
  }
  void Drain() {
    while (queue.ready() > 0) Turn();
  }

  void End(Request& request, Outcome outcome) {
    using Ending = RunQueue::Ending;
    const Ending failure = outcome == Outcome::kExpired ? Ending::kExpired : Ending::kOther;
    queue.Remove(request, outcome == Outcome::kServed ? Ending::kSucceeded : failure);
    request.outcome = outcome;
    request.ended = now;
  }

  RunQueue queue{1};
  std::deque<Request> requests;
  Clock::time_point now;
  int slowness = 1;
};

using enum Simulation::Outcome;

TEST(RunQueue, EqualsFinishOneAfterAnother) {
  Simulation simulation;
  for (int i = 0; i < 5; ++i) simulation.Submit(1, 100ms);
  simulation.Drain();
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(simulation.requests[i].ended.time_since_epoch(), (i + 1) * 100ms);
  }
}

TEST(RunQueue, ASmallRequestPassesAQueueOfLongOnes) {
  Simulation simulation;
  for (int i = 0; i < 20; ++i) simulation.Submit(1, 10s);
  simulation.RunUntil(simulation.now + 15s);
  const Clock::time_point start = simulation.now;
  const auto& small = simulation.Submit(2, 1ms);
  simulation.Drain();
  EXPECT_EQ(small.ended - start, 1ms);
}

TEST(RunQueue, EverNewKindsDoNotStarveALongRequest) {
  Simulation simulation;
  const auto& slow = simulation.Submit(1, 1s);
  for (size_t kind = 2; kind < 250; ++kind) {
    const auto& brief = simulation.Submit(kind, 10ms);
    while (brief.outcome == kPending) simulation.Turn();
  }
  EXPECT_EQ(slow.outcome, kServed);
}

// The share of the worker's time that goes to timely replies, at three times its capacity.
double Goodput(int kinds, Clock::duration timeout) {
  Simulation simulation;
  std::minstd_rand random(kinds);
  Clock::time_point next;
  while (next.time_since_epoch() < 60s) {
    const auto cost = 50ms + random() % 50 * 1ms;
    simulation.Submit(random() % kinds, cost, timeout);
    next += std::chrono::microseconds(cost) / 3;
    simulation.RunUntil(next);
  }
  std::chrono::duration<double> useful{};
  for (const auto& request : simulation.requests) {
    if (request.outcome == kServed) useful += request.cost;
  }
  return useful / 60s;
}

TEST(RunQueue, OverloadWithDeadlinesKeepsItsGoodput) {
  for (const int kinds : {1, 3, 10, 30}) {
    EXPECT_GT(Goodput(kinds, 5s), 0.95) << kinds;
    // Many kinds interleave, and each has to be measured first.
    EXPECT_GT(Goodput(kinds, 1300ms), kinds <= 10 ? 0.95 : 0.75) << kinds;
    EXPECT_GT(Goodput(kinds, 300ms), kinds <= 3 ? 0.95 : 0.7) << kinds;
  }
}

TEST(RunQueue, RefusesOnArrivalOnlyForWorkThatIsInTheWay) {
  Simulation simulation;
  simulation.Submit(1, 100ms);
  simulation.Drain();
  EXPECT_EQ(simulation.Submit(1, 100ms, 1ms).outcome, kPending) << "an idle worker always tries";
  simulation.Drain();

  auto& ahead = simulation.Submit(1, 100ms);
  EXPECT_EQ(simulation.Submit(1, 100ms, 200ms).outcome, kRefused);
  simulation.queue.EndTurn(simulation.queue.Pop(), {});
  ahead.asleep = true;
  EXPECT_EQ(simulation.Submit(1, 100ms, 200ms).outcome, kPending);
  EXPECT_EQ(simulation.Submit(1, 100ms, 300ms).outcome, kPending);
}

TEST(RunQueue, RefusesAtItsTurnWhatHasBecomeLate) {
  Simulation simulation;
  simulation.Submit(1, 100ms);
  const auto& late = simulation.Submit(1, 100ms, 150ms);
  const auto& last = simulation.Submit(1, 100ms, 250ms);
  simulation.Drain();
  EXPECT_EQ(late.outcome, kRefused);
  EXPECT_EQ(last.outcome, kServed);
}

TEST(RunQueue, ACostThatIsTooHighIsCorrectedOnABusyServer) {
  Simulation simulation;
  simulation.slowness = 20;
  simulation.Submit(1, 10ms);
  simulation.Drain();
  simulation.slowness = 1;
  simulation.Submit(2, 1h);
  for (int i = 0; i < 30; ++i) {
    simulation.Submit(1, 10ms, 100ms);
    simulation.RunUntil(simulation.now + 100ms);
  }
  EXPECT_EQ(simulation.requests[2].outcome, kRefused);
  EXPECT_EQ(simulation.requests.back().outcome, kServed);
}

}  // namespace
}  // namespace cuboid::server
