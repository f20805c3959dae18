// Orders the tasks' slabs by playing the execution through, and sizes each ring as it goes.
#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/graph/program.h"

namespace cuboid {
namespace {

// Slabs grow where there would be more steps than this, which bounds the time to plan.
constexpr int64_t kMaxSteps = int64_t{1} << 19;

// A task between tensors that are whole anyway gains nothing from slabs that fit a cache.
constexpr int64_t kWholeTensorSlabFactor = 8;

class Scheduler {
 public:
  Scheduler(Program& program, int64_t slab_bytes)
      : program_(program),
        states_(program.tasks.size()),
        readers_(program.stores.size()),
        unfinished_writers_(program.stores.size()) {
    for (size_t task = 0; task < states_.size(); ++task) {
      ListReads(task);
      if (program.tasks[task].kind != Task::Kind::kSend)
        ++unfinished_writers_[program.tasks[task].output.store];
      states_[task].wanted = WantedPlanes(task, slab_bytes);
      Advance(task, 0);
    }
  }

  void Run() {
    // Outputs advance side by side, so that what they share need not be kept whole.
    while (const std::optional<size_t> sender = LeastAdvancedSender()) {
      Produce(*sender, states_[*sender].next.end);
    }
    if (program_.transfer == Transfer::kWhole) return;
    for (size_t task = 0; task < states_.size(); ++task) {
      const Task& input = program_.tasks[task];
      if (input.kind == Task::Kind::kReceive) Produce(task, input.planes);
    }
  }

  size_t reader_count(size_t store) const { return readers_[store].size(); }

 private:
  struct Read {
    const Operand* operand;
    std::optional<int> operator_input;  // Otherwise it reads the planes that the task writes.
    Range needed;                       // By the task's next slab, in the store's planes.
  };
  struct State {
    int64_t wanted = 1;
    Range next;  // Empty once the task is finished.
    std::vector<Read> reads;
  };

  void ListReads(size_t index) {
    const Task& task = program_.tasks[index];
    std::vector<Read>& reads = states_[index].reads;
    for (int i = 0; i < std::ssize(task.inputs); ++i) {
      reads.push_back({&task.inputs[i], task.op ? std::optional(i) : std::nullopt});
    }
    task.epilogue.ForEach([&](const Operand& operand, bool) { reads.push_back({&operand}); });
    for (const Read& read : reads) readers_[read.operand->store].push_back(&read);
  }

  int64_t WantedPlanes(size_t index, int64_t slab_bytes) const {
    const Task& task = program_.tasks[index];
    int64_t plane_bytes = 1;
    bool touches_arena = false;
    const auto consider = [&](const Operand& operand) {
      const Store& store = program_.stores[operand.store];
      if (store.planes() < task.planes) return;
      plane_bytes = std::max(plane_bytes, store.spec.bytes() / std::max<int64_t>(task.planes, 1));
      touches_arena = touches_arena || store.kind == Store::Kind::kArena;
    };
    if (task.kind != Task::Kind::kSend) consider(task.output);
    if (!task.inputs.empty()) consider(task.inputs[0]);
    if (!touches_arena) slab_bytes *= kWholeTensorSlabFactor;
    const int64_t most_slabs = CeilDiv(kMaxSteps, std::ssize(program_.tasks));
    return std::max({int64_t{1}, slab_bytes / plane_bytes, CeilDiv(task.planes, most_slabs)});
  }

  void Advance(size_t index, int64_t begin) {
    const Task& task = program_.tasks[index];
    State& state = states_[index];
    state.next = {begin, begin};
    if (begin < task.planes) {
      state.next.end = task.op ? task.op->SlabEnd(begin, state.wanted)
                               : std::min(begin + state.wanted, task.planes);
    }
    for (Read& read : state.reads) {
      const int64_t planes = program_.stores[read.operand->store].planes();
      if (state.next.empty()) {
        read.needed = {planes, planes};
      } else if (read.operand->needs_whole_store) {
        read.needed = {0, planes};
      } else if (read.operator_input) {
        read.needed =
            task.op->InputPlanes(*read.operator_input, state.next).value_or(Range{0, planes});
      } else {
        read.needed = state.next;
      }
    }
  }

  std::optional<size_t> LeastAdvancedSender() const {
    std::optional<size_t> least;
    double least_share = 2;
    for (size_t task = states_.size() - program_.outputs.size(); task < states_.size(); ++task) {
      if (states_[task].next.empty()) continue;
      const double share = static_cast<double>(states_[task].next.end) /
                           static_cast<double>(program_.tasks[task].planes);
      if (share < least_share) {
        least = task;
        least_share = share;
      }
    }
    return least;
  }

  struct Goal {
    size_t task;
    int64_t end;
  };

  bool Reached(Goal goal) const {
    return states_[goal.task].next.empty() || states_[goal.task].next.begin >= goal.end;
  }

  std::optional<Goal> FirstUnmetNeed(size_t task) const {
    for (const Read& read : states_[task].reads) {
      for (const int producer : read.operand->producers) {
        const Goal goal = {static_cast<size_t>(producer), read.needed.end};
        if (!Reached(goal)) return goal;
      }
    }
    return std::nullopt;
  }

  // With a stack of its own, because a graph may be thousands of nodes deep.
  void Produce(size_t task, int64_t end) {
    std::vector<Goal> goals = {{task, end}};
    while (!goals.empty()) {
      const Goal goal = goals.back();
      if (Reached(goal)) {
        goals.pop_back();
      } else if (const std::optional<Goal> need = FirstUnmetNeed(goal.task)) {
        goals.push_back(*need);
      } else {
        Emit(goal.task);
      }
    }
  }

  void Touch(Store& store) const {
    const int64_t step = std::ssize(program_.steps);
    store.lifetime = {store.lifetime.empty() ? step : store.lifetime.begin, step + 1};
  }

  int64_t FirstNeededPlane(int store) const {
    int64_t first = program_.stores[store].planes();
    for (const Read* read : readers_[store]) first = std::min(first, read->needed.begin);
    return first;
  }

  void Emit(size_t index) {
    const int64_t step = std::ssize(program_.steps);
    const Task& task = program_.tasks[index];
    const Range planes = states_[index].next;
    for (const Read& read : states_[index].reads) Touch(program_.stores[read.operand->store]);
    if (task.kind != Task::Kind::kSend) {
      Store& store = program_.stores[task.output.store];
      Touch(store);
      Range held = {std::min(planes.begin, FirstNeededPlane(task.output.store)), planes.end};
      if (task.kind == Task::Kind::kReceive && program_.transfer != Transfer::kWhole) {
        store.lifetime.begin = 0;
        store.written = {{0, store.planes()}};
        held = task.port == program_.streamed_input
                   ? Range{held.begin, held.end + program_.inputs[task.port].planes_per_box()}
                   : Range{0, store.planes()};
      }
      if (store.written.empty() || store.written.back().planes < planes.end)
        store.written.push_back({step, planes.end});
      if (planes.end == task.planes) --unfinished_writers_[task.output.store];
      store.capacity = std::max(store.capacity, std::min(held.size(), store.planes()));
    }
    // A slab of some operators never spans two batch entries, however large it is asked to be.
    Require(std::ssize(program_.steps) < 4 * kMaxSteps,
            "the work takes too many steps to plan; send a smaller batch");
    program_.steps.push_back({static_cast<int>(index), planes});
    Advance(index, planes.end);
    for (const Read& read : states_[index].reads) {
      const int store = read.operand->store;
      if (program_.stores[store].kind != Store::Kind::kArena || unfinished_writers_[store] > 0)
        continue;
      program_.stores[store].released.push_back({step, FirstNeededPlane(store)});
    }
  }

  Program& program_;
  std::vector<State> states_;
  std::vector<std::vector<const Read*>> readers_;
  std::vector<int> unfinished_writers_;
};

}  // namespace

void ScheduleSteps(Program& program, const Machine& machine, int64_t slab_bytes) {
  Scheduler scheduler(program, slab_bytes);
  scheduler.Run();
  program.steps.shrink_to_fit();
  for (size_t i = 0; i < program.stores.size(); ++i) {
    Store& store = program.stores[i];
    if (store.kind != Store::Kind::kArena) store.capacity = store.planes();
    // Of several readers, one usually follows the writer closely.
    store.is_cold = store.bytes() > machine.l3_bytes / 2 && scheduler.reader_count(i) == 1;
  }
}

}  // namespace cuboid
