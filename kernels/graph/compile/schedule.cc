// Chooses each action's slabs, and plays the execution through to size each ring.
#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/graph/compile/passes.h"
#include "kernels/graph/execute/step_order.h"

namespace cuboid {
namespace {

// Slabs grow where there would be more steps than this, which bounds the time to plan.
constexpr int64_t kMaxSteps = int64_t{1} << 20;
constexpr int64_t kStepsBetweenPolls = 4096;

// An action between tensors that are whole anyway gains nothing from slabs that fit a cache.
constexpr int64_t kWholeTensorSlabFactor = 8;

// A store's progress is noted no more finely than this.
constexpr int64_t kMarksPerStore = 256;

void ChooseSlabs(Program& program, int64_t slab_bytes) {
  const int64_t most_slabs = CeilDiv(kMaxSteps, std::max<int64_t>(std::ssize(program.actions), 1));
  for (Action& action : program.actions) {
    int64_t plane_bytes = 1;
    bool touches_arena = false;
    const auto consider = [&](const Operand& operand) {
      const Store& store = program.stores[operand.store];
      if (store.planes() < action.planes) return;
      plane_bytes = std::max(plane_bytes, store.spec.bytes() / std::max<int64_t>(action.planes, 1));
      touches_arena = touches_arena || store.kind == Store::Kind::kArena;
    };
    if (action.kind != Action::Kind::kSend) consider(action.output);
    if (!action.inputs.empty()) consider(action.inputs[0]);
    const int64_t bytes = touches_arena ? slab_bytes : slab_bytes * kWholeTensorSlabFactor;
    const int64_t wanted = std::max<int64_t>(bytes / plane_bytes, 1);
    action.slab_planes = std::max(wanted, CeilDiv(action.planes, most_slabs));
    program.has_too_many_planes = program.has_too_many_planes || action.slab_planes > wanted;
  }
}

class RingSizer {
 public:
  explicit RingSizer(Program& program)
      : program_(program),
        order_(program),
        readers_(program.stores.size()),
        unfinished_writers_(program.stores.size()),
        is_read_early_(program.stores.size()) {
    for (int index = 0; index < std::ssize(program.actions); ++index) {
      const Action& action = program.actions[index];
      if (action.kind != Action::Kind::kSend) ++unfinished_writers_[action.output.store];
      if (action.tallies) ++unfinished_writers_[action.tallies->store];
      for (const StepOrder::Read& read : order_.reads(index)) {
        readers_[read.operand->store].push_back(&read);
      }
    }
  }

  void Run(const Team& team) {
    for (; !order_.done(); ++step_) {
      if (step_ % kStepsBetweenPolls == 0) team.CheckCancelled();
      // A slab of some operators never spans two batch entries, however large it is asked to be.
      Require(step_ < 2 * kMaxSteps, "the work takes too many steps to plan; send a smaller batch");
      const auto [index, planes] = order_.current();
      const Action& action = program_.actions[index];
      if (action.kind != Action::Kind::kSend) NoteWrite(action, action.output.store, planes);
      if (action.tallies) NoteWrite(action, action.tallies->store, planes);
      order_.Advance();
      for (const StepOrder::Read& read : order_.reads(index)) NoteRead(read.operand->store);
    }
  }

  // Of several readers, one that starts before the store is full usually keeps up with its writer.
  bool IsFollowedClosely(size_t store) const {
    return readers_[store].size() > 1 && is_read_early_[store];
  }

 private:
  static int64_t MarkGranule(const Store& store) { return store.planes() / kMarksPerStore + 1; }

  void Touch(Store& store) const {
    store.lifetime = {store.lifetime.empty() ? step_ : store.lifetime.begin, step_ + 1};
  }

  void Mark(std::vector<Store::Mark>& marks, int64_t planes) const {
    if (marks.empty() || marks.back().planes < planes) marks.push_back({step_, planes});
  }

  int64_t FirstNeededPlane(int store) const {
    int64_t first = program_.stores[store].planes();
    for (const StepOrder::Read* read : readers_[store]) first = std::min(first, read->needed.begin);
    return first;
  }

  void NoteWrite(const Action& action, int index, Range planes) {
    Store& store = program_.stores[index];
    Touch(store);
    const int64_t written_end = action.subgraph ? action.subgraph->WrittenEnd(planes) : planes.end;
    Range held = {std::min(planes.begin, FirstNeededPlane(index)), written_end};
    if (action.kind == Action::Kind::kReceive && program_.transfers.inputs != Transfer::kWhole) {
      store.lifetime.begin = 0;
      store.written = {{0, store.planes()}};
      held = action.port == program_.streamed_input
                 ? Range{held.begin, held.end + program_.inputs[action.port].planes_per_box()}
                 : Range{0, store.planes()};
    }
    Mark(store.written, std::min(RoundUp(written_end, MarkGranule(store)), store.planes()));
    if (planes.end == action.planes) --unfinished_writers_[index];
    store.capacity = std::max(store.capacity, std::min(held.size(), store.planes()));
  }

  void NoteRead(int index) {
    Store& store = program_.stores[index];
    Touch(store);
    if (unfinished_writers_[index] > 0) is_read_early_[index] = true;
    if (store.kind != Store::Kind::kArena || unfinished_writers_[index] > 0) return;
    Mark(store.released, FirstNeededPlane(index) / MarkGranule(store) * MarkGranule(store));
  }

  Program& program_;
  StepOrder order_;
  std::vector<std::vector<const StepOrder::Read*>> readers_;
  std::vector<int> unfinished_writers_;
  std::vector<bool> is_read_early_;
  int64_t step_ = 0;
};

}  // namespace

void ScheduleSteps(Program& program, const Machine& machine, const Team& team, int64_t slab_bytes) {
  ChooseSlabs(program, slab_bytes);
  RingSizer sizer(program);
  sizer.Run(team);
  for (size_t i = 0; i < program.stores.size(); ++i) {
    Store& store = program.stores[i];
    if (store.kind != Store::Kind::kArena) store.capacity = store.planes();
    store.is_cold = store.bytes() > machine.l3_bytes / 2 && !sizer.IsFollowedClosely(i);
  }
}

}  // namespace cuboid
