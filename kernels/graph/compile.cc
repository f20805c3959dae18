#include "kernels/graph/compile.h"

#include <algorithm>
#include <utility>

#include "kernels/base/text.h"
#include "kernels/graph/fusion.h"
#include "kernels/graph/memory_savings.h"
#include "kernels/graph/program.h"
#include "kernels/graph/step_order.h"

namespace cuboid {
namespace {

// A slab stays in the last-level cache from its producer to its consumer, and is enough work to
// keep a team busy.
constexpr int64_t kSlabBytesPerThread = int64_t{1} << 20;

// Whether a task needs all of a computed value, or all of `store`, before it can start.
bool HasGlobalStep(const Program& program, const Store& store) {
  const StepOrder order(program);
  for (int task = 0; task < std::ssize(program.tasks); ++task) {
    const OperatorPtr& op = program.tasks[task].op;
    for (const auto& [operand, input, needed] : order.reads(task)) {
      const bool is_computed =
          !operand->producers.empty() && program.tasks[operand->producers[0]].op;
      const bool is_whole = operand->needs_whole_store ||
                            (input && !needed.empty() && !op->InputPlanes(*input, {0, 1}));
      if (is_whole && (is_computed || &program.stores[operand->store] == &store)) return true;
    }
  }
  return false;
}

std::string WhyNotStreamed(const Program& program) {
  const Store* largest = nullptr;
  for (const Store& store : program.stores) {
    if (store.kind == Store::Kind::kArena && (!largest || store.bytes() > largest->bytes())) {
      largest = &store;
    }
  }
  if (!largest || largest->planes() <= 1) return "";
  if (largest->capacity == largest->planes() && HasGlobalStep(program, *largest)) {
    return StrCat("it must hold the whole of a tensor of shape ", largest->spec.shape,
                  ", because a step such as a normalisation or a reshape reads all of its planes");
  }
  if (program.transfer == Transfer::kWhole) return "";
  if (program.has_too_many_planes) {
    return StrCat("its ", largest->planes(),
                  " planes are too many for thin slabs, so send it in parts");
  }
  return StrCat("even thin slabs hold ", largest->capacity, " planes of a tensor of shape ",
                largest->spec.shape,
                ". Memory follows the cross-section, so put the longest axis first");
}

class ProgramPlan : public Plan {
 public:
  // `program` has its tasks and no steps yet.
  ProgramPlan(Program program, const Graph& graph, int threads, int64_t slab_bytes)
      : program_(std::move(program)) {
    for (const PortLayout& layout : program_.inputs) info_.inputs.push_back(layout.port());
    for (const PortLayout& layout : program_.outputs) info_.outputs.push_back(layout.port());
    info_.upload_order = IdentityOrder(info_.inputs.size());
    std::stable_sort(info_.upload_order.begin(), info_.upload_order.end(), [&](int a, int b) {
      return info_.inputs[a].spec.bytes() < info_.inputs[b].spec.bytes();
    });
    if (program_.transfer == Transfer::kInOrder && !info_.inputs.empty()) {
      program_.streamed_input = info_.upload_order.back();
      info_.order_required = true;
    }
    ScheduleSteps(program_, graph.machine(), graph.team(), slab_bytes);
    PlaceStores(program_);
    CountMemory(threads);
    info_.why_not_streamed = WhyNotStreamed(program_);
  }

  const PlanInfo& info() const override { return info_; }

  std::unique_ptr<Execution> Start(Bindings bindings) const override {
    return StartProgram(program_, std::move(bindings));
  }

 private:
  void CountMemory(int threads) {
    int64_t weights = 0;
    for (const Task& task : program_.tasks) {
      if (!task.op) continue;
      program_.scratch_bytes = std::max(program_.scratch_bytes, task.op->ScratchBytes(threads));
      if (const std::optional<Packing> packing = task.op->packing()) {
        // The cache keeps a copy of a request's weights, to know them again.
        const Store& source = program_.stores[task.inputs[packing->input].store];
        weights = CheckedAdd(weights, packing->bytes + (source.constant ? 0 : source.bytes()));
      }
    }
    info_.memory_bytes =
        BufferPool::Footprint(CheckedAdd(program_.arena_bytes, program_.scratch_bytes)) + weights;
    // A task stands for its operator, operands and store, which come to about this much.
    constexpr int64_t kTaskBytes = 2048;
    info_.resident_bytes = std::ssize(program_.tasks) * kTaskBytes + program_.folded_bytes;
  }

  Program program_;
  PlanInfo info_;
};

}  // namespace

PlanPtr Compile(const Graph& graph, const PlanOptions& options) {
  const Graph fused = FusePointwise(graph);
  Program program = BuildTasks(fused, options.transfer);
  program.folded_bytes = graph.folded_bytes() + fused.folded_bytes();
  UseShallowerSlabs(program);
  UseLighterWeights(program);

  const auto finish = [&](const Program& tasks, int64_t slab_bytes) {
    return std::make_shared<const ProgramPlan>(tasks, graph, options.threads, slab_bytes);
  };
  const auto fits = [&](const PlanPtr& plan) {
    return plan->info().memory_bytes <= options.memory_budget;
  };

  // Each attempt gives up a little more: the free order of chunks, deep slabs, fast algorithms.
  const int64_t slab_bytes = kSlabBytesPerThread * std::max(options.threads, 2);
  if (PlanPtr plan = finish(program, slab_bytes); fits(plan)) return plan;
  if (program.transfer == Transfer::kAnyOrder) {
    program.transfer = Transfer::kInOrder;
    if (PlanPtr plan = finish(program, slab_bytes); fits(plan)) return plan;
  }
  constexpr int64_t kLeastSlabBytes = int64_t{64} << 10;
  const std::vector<Replacement> savings = ListSavings(program);
  const auto with_savings = [&](size_t count) {
    Program leaner = program;
    for (size_t i = 0; i < count; ++i) leaner.tasks[savings[i].task].op = savings[i].op;
    return finish(leaner, kLeastSlabBytes);
  };
  // Bisects for the fewest savings that fit.
  PlanPtr best = with_savings(savings.size());
  for (size_t low = 0, high = savings.size(); low < high && fits(best);) {
    const size_t middle = (low + high) / 2;
    if (PlanPtr plan = with_savings(middle); fits(plan)) {
      best = std::move(plan);
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return best;
}

}  // namespace cuboid
