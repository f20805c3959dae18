// Decides whose turn it is, and whether a deadline can be met. It reads no clock and takes no lock.
//
// Activities of one kind form a lane and run oldest first, because equals that share a worker all
// finish late. Lanes share the workers equally, so a small request passes a long one and none
// starves.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

namespace cuboid::server {

using Clock = std::chrono::steady_clock;

// Long enough for an activity to make use of the caches that it warms.
inline constexpr auto kQuantum = std::chrono::milliseconds(10);

// A request whose tensors are no larger is small. A client may also send this much on a
// stream ahead of the server's reads.
inline constexpr int64_t kSmallRequestBytes = int64_t{64} << 10;

// What an activity asks of the workers.
struct Demand {
  // Activities of one kind cost about the same for each unit of `size`.
  size_t kind = 0;
  double size = 1;
  Clock::time_point deadline = Clock::time_point::max();
  // A small activity has a part of the queue and of the memory that others cannot fill.
  bool is_small = false;
};

class Activity;

class RunQueue {
 public:
  // An activity's place, which must not move between Add and Remove.
  struct Ticket {
    Activity* activity = nullptr;
    Demand demand;
    // An activity that waits for its client is in nobody's way.
    bool asleep = false;
    int64_t arrival = 0;
    Clock::duration spent{};
  };

  enum class Ending { kSucceeded, kExpired, kOther };

  explicit RunQueue(int workers) : workers_(workers) {}

  void Add(Ticket& ticket);
  // Learns its kind's cost from an activity that succeeded or expired.
  void Remove(Ticket& ticket, Ending ending);

  // Makes it ready for a turn. An urgent one, which may be ready already, goes before all others.
  void Push(Ticket& ticket, bool urgent = false);
  // Begins a turn. There must be one that is ready.
  Ticket& Pop();
  void EndTurn(Ticket& ticket, Clock::duration spent);
  int64_t ready() const { return ready_; }
  // How many of the kind there are, in any state.
  int64_t CountOf(size_t kind) const;

  // If the activity should be refused because it would end after its deadline, the time that it
  // needs. One that is well under way, or has a worker to itself, is never refused.
  std::optional<Clock::duration> WouldBeLate(const Ticket& ticket, Clock::time_point now);

 private:
  struct Lane {
    // Both by arrival.
    std::map<int64_t, Ticket*> all;
    std::map<int64_t, Ticket*> ready;
    int running = 0;
    Clock::duration virtual_time{};
  };

  // What the last few activities of a kind took, in seconds for each unit of size.
  struct Cost {
    size_t kind = 0;
    std::vector<double> samples;
  };

  // The median, or 0 for a kind that has not been measured.
  double UnitCost(size_t kind) const;

  int workers_;
  std::map<size_t, Lane> lanes_;
  std::deque<Ticket*> urgent_;
  std::array<Cost, 1021> costs_;
  // How long a lane would have run by now if it had always been there, sharing equally.
  Clock::duration virtual_time_{};
  int64_t arrivals_ = 0;
  int64_t ready_ = 0;
};

}  // namespace cuboid::server
