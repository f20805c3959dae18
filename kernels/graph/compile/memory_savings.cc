#include "kernels/graph/compile/memory_savings.h"

#include <algorithm>
#include <map>
#include <utility>

namespace cuboid {
namespace {

using Saving = Operator::Saving;

// A network's deep layers have most of its weights and little of its work, and a large tile makes
// their weights eight times larger. Lighter filters there save much for a few percent of the time.
constexpr double kShareOfTimeForLighterWeights = 0.02;
// Even a quick network may give this much, which is about a hundredth of a second on one core.
constexpr double kLeastCostForLighterWeights = 6e7;
constexpr int64_t kHeavyWeightBytes = int64_t{1} << 20;
constexpr int64_t kHeavyProgramBytes = int64_t{64} << 20;

// Dilation deepens a layer's slabs. Beyond this, the memory is worth more than the speed.
constexpr int64_t kDeepSlabPlanes = 8;
constexpr int64_t kDeepSlabBytes = int64_t{96} << 20;

int64_t LeastSlabPlanes(const Operator& op) {
  return PlaneCount(op.output().shape) == 0 ? 0 : op.SlabEnd(0, 1);
}

int64_t LeastSlabBytes(const Operator& op) {
  const int64_t planes = LeastSlabPlanes(op);
  return planes == 0 ? 0 : op.output().bytes() / PlaneCount(op.output().shape) * planes;
}

int64_t PackedBytes(const Operator& op) { return op.packing().value_or(Packing{}).bytes; }

}  // namespace

void UseShallowerSlabs(Program& program) {
  for (Action& action : program.actions) {
    if (!action.op || program.stores[action.output.store].kind != Store::Kind::kArena) continue;
    while (LeastSlabPlanes(*action.op) > kDeepSlabPlanes &&
           LeastSlabBytes(*action.op) > kDeepSlabBytes) {
      OperatorPtr leaner = action.op->Leaner(Saving::kPlanes);
      if (!leaner) break;
      action.op = std::move(leaner);
    }
  }
}

void UseLighterWeights(Program& program) {
  struct Trade {
    Action* action;
    OperatorPtr op;
    double cost;
    int64_t bytes;
  };
  // By the time that each byte saved costs.
  std::multimap<double, Trade> trades;
  const auto offer = [&](Action& action) {
    if (PackedBytes(*action.op) < kHeavyWeightBytes) return;
    OperatorPtr op = action.op->Leaner(Saving::kPackedWeights);
    if (!op) return;
    const Trade trade = {&action, op, op->cost() - action.op->cost(),
                         PackedBytes(*action.op) - PackedBytes(*op)};
    trades.emplace(trade.cost / static_cast<double>(std::max<int64_t>(trade.bytes, 1)), trade);
  };
  double allowance = 0;
  int64_t packed = 0;
  for (Action& action : program.actions) {
    if (!action.op) continue;
    allowance += kShareOfTimeForLighterWeights * action.op->cost();
    packed = CheckedAdd(packed, PackedBytes(*action.op));
    offer(action);
  }
  allowance = std::max(allowance, kLeastCostForLighterWeights);
  while (!trades.empty() && packed > kHeavyProgramBytes) {
    const Trade trade = std::move(trades.extract(trades.begin()).mapped());
    if (trade.cost > allowance) continue;
    allowance -= trade.cost;
    packed -= trade.bytes;
    trade.action->op = trade.op;
    offer(*trade.action);
  }
}

std::vector<Replacement> ListSavings(const Program& program) {
  // By the bytes that each would replace.
  std::multimap<int64_t, Replacement, std::greater<>> offers;
  const auto offer = [&](int action, const OperatorPtr& op) {
    if (OperatorPtr leaner = op ? op->Leaner(Saving::kPlanes) : nullptr) {
      offers.insert({LeastSlabBytes(*op) + PackedBytes(*op), {action, std::move(leaner)}});
    }
  };
  for (int action = 0; action < std::ssize(program.actions); ++action)
    offer(action, program.actions[action].op);
  std::vector<Replacement> savings;
  while (!offers.empty()) {
    savings.push_back(std::move(offers.extract(offers.begin()).mapped()));
    offer(savings.back().action, savings.back().op);
  }
  return savings;
}

}  // namespace cuboid
