#include "server/schedule/run_queue.h"

#include <algorithm>

namespace cuboid::server {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr size_t kSamples = 5;
// Allows for noise: what is admitted with no time to spare often ends just too late.
constexpr double kMargin = 1.25;
// The share of its cost after which an activity is well under way.
constexpr double kBegun = 0.1;
constexpr double kDoubt = 15.0 / 16;

}  // namespace

void RunQueue::Add(Ticket& ticket) {
  ticket.arrival = ++arrivals_;
  lanes_[ticket.demand.kind].all.emplace(ticket.arrival, &ticket);
}

void RunQueue::Remove(Ticket& ticket, Ending ending) {
  const size_t kind = ticket.demand.kind;
  Lane& lane = lanes_.at(kind);
  lane.all.erase(ticket.arrival);
  if (lane.all.empty()) lanes_.erase(kind);
  double sample = Seconds(ticket.spent).count() / ticket.demand.size;
  // Without a guess from those that expire, an overload in which none succeeds would never end.
  if (ending == Ending::kExpired) sample *= 2;
  if (ending == Ending::kOther || (ending == Ending::kExpired && sample <= UnitCost(kind))) return;
  Cost& cost = costs_[kind % costs_.size()];
  if (cost.kind != kind) cost = {kind, {}};
  if (cost.samples.size() == kSamples) cost.samples.erase(cost.samples.begin());
  cost.samples.push_back(sample);
}

void RunQueue::Push(Ticket& ticket, bool urgent) {
  Lane& lane = lanes_.at(ticket.demand.kind);
  if (lane.ready.erase(ticket.arrival) == 0) ++ready_;
  ticket.asleep = false;
  if (urgent) {
    urgent_.push_back(&ticket);
    return;
  }
  // A lane that is new, or has slept, starts level with the others: it runs soon, without any
  // credit for the time that it was away.
  if (lane.ready.empty()) lane.virtual_time = std::max(lane.virtual_time, virtual_time_ - kQuantum);
  lane.ready.emplace(ticket.arrival, &ticket);
}

RunQueue::Ticket& RunQueue::Pop() {
  --ready_;
  if (!urgent_.empty()) {
    Ticket& ticket = *urgent_.front();
    urgent_.pop_front();
    ++lanes_.at(ticket.demand.kind).running;
    return ticket;
  }
  const auto rank = [](const Lane& lane) {
    return lane.ready.empty() ? std::pair(Clock::duration::max(), int64_t{0})
                              : std::pair(lane.virtual_time, lane.ready.begin()->first);
  };
  Lane& lane = std::min_element(lanes_.begin(), lanes_.end(), [&](const auto& a, const auto& b) {
                 return rank(a.second) < rank(b.second);
               })->second;
  virtual_time_ = std::max(virtual_time_, lane.virtual_time);
  ++lane.running;
  return *lane.ready.extract(lane.ready.begin()).mapped();
}

void RunQueue::EndTurn(Ticket& ticket, Clock::duration spent) {
  virtual_time_ += spent / std::count_if(lanes_.begin(), lanes_.end(), [](const auto& entry) {
                     return entry.second.running > 0 || !entry.second.ready.empty();
                   });
  Lane& lane = lanes_.at(ticket.demand.kind);
  --lane.running;
  lane.virtual_time += spent;
  ticket.spent += spent;
}

int64_t RunQueue::CountOf(size_t kind) const {
  const auto lane = lanes_.find(kind);
  return lane == lanes_.end() ? 0 : std::ssize(lane->second.all);
}

std::optional<Clock::duration> RunQueue::WouldBeLate(const Ticket& ticket, Clock::time_point now) {
  const Demand& demand = ticket.demand;
  if (demand.deadline == Clock::time_point::max()) return std::nullopt;
  const double cost = UnitCost(demand.kind) * demand.size;
  if (Seconds(ticket.spent).count() >= kBegun * cost) return std::nullopt;

  int64_t rivals = 0;
  const auto work_before = [&](size_t kind, int64_t arrival) {
    const double unit = UnitCost(kind);
    double work = 0;
    for (const auto& [its_arrival, other] : lanes_.at(kind).all) {
      if (other == &ticket || other->asleep) continue;
      ++rivals;
      if (its_arrival > arrival) continue;
      // Another kind's activity counts whole, since under load the next takes its place.
      const double done = kind == demand.kind ? Seconds(other->spent).count() : 0;
      work += std::max(unit * other->demand.size - done, 0.0);
    }
    return work;
  };
  const double own_lane = work_before(demand.kind, ticket.arrival) + cost;
  const bool only_of_its_kind = rivals == 0;
  // Meanwhile each other lane gets as much time, if it has the work.
  double work = own_lane;
  for (const auto& [kind, lane] : lanes_) {
    if (kind != demand.kind) work += std::min(work_before(kind, arrivals_), own_lane);
  }
  const Seconds needed(kMargin * std::max(work / workers_, cost));
  if (rivals < workers_ || needed <= demand.deadline - now) return std::nullopt;

  // Only running corrects a cost, so one that is too high must not shut its kind out for ever.
  if (only_of_its_kind) {
    for (double& sample : costs_[demand.kind % costs_.size()].samples) sample *= kDoubt;
  }
  return std::chrono::duration_cast<Clock::duration>(needed);
}

double RunQueue::UnitCost(size_t kind) const {
  const Cost& cost = costs_[kind % costs_.size()];
  if (cost.kind != kind || cost.samples.empty()) return 0;
  std::array<double, kSamples> sorted = {};
  std::partial_sort_copy(cost.samples.begin(), cost.samples.end(), sorted.begin(), sorted.end());
  return sorted[(cost.samples.size() - 1) / 2];
}

}  // namespace cuboid::server
