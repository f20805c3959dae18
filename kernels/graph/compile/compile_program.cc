#include "kernels/graph/compile/compile_program.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/graph/compile/memory_savings.h"
#include "kernels/graph/compile/passes.h"
#include "kernels/graph/compile/plan_info.h"
#include "kernels/graph/rewrite/chains.h"
#include "kernels/graph/rewrite/fusion.h"
#include "kernels/graph/rewrite/normalised_loads.h"
#include "kernels/graph/rewrite/patterns.h"
#include "kernels/graph/rewrite/upsampling.h"

namespace cuboid {
namespace {

// A slab stays in the last-level cache from its producer to its consumer, and is enough work to
// keep a team busy.
constexpr int64_t kSlabBytesPerThread = int64_t{1} << 20;
constexpr int64_t kThinSlabBytes = int64_t{64} << 10;
// An action stands for its operator, operands and store, which come to about this much.
constexpr int64_t kActionBytes = 2048;

SlabProducerPtr ChooseKernel(const Graph& graph, const Node& node, const Target& target) {
  try {
    return node.what.Choose(target, graph.specs(node.inputs));
  } catch (const Error& error) {
    if (node.name.empty()) throw;
    Fail(error.code(), "node '", node.name, "' (", node.what.kind(), "): ", error.what());
  }
}

// The steps that led to a constant are gone with the graph.
int64_t EvaluatedBytesInUse(const Graph& graph) {
  const std::vector<int> uses = CountUses(graph);
  int64_t bytes = 0;
  for (size_t id = 0; id < uses.size(); ++id) {
    const auto* constant = graph.nodes()[id].what.As<op::Constant>();
    if (uses[id] > 0 && constant && constant->is_evaluated)
      bytes += constant->tensor->spec().bytes();
  }
  return bytes;
}

// A subgraph holds its memory no longer than its output lives, so those in a row take turns.
int64_t MostHeldBySubgraphs(const Program& program, int64_t SubgraphKernel::Memory::*part) {
  std::vector<std::pair<int64_t, int64_t>> changes;  // At which step, and by how many bytes.
  for (const Action& action : program.actions) {
    if (!action.subgraph) continue;
    const Range steps = program.stores[action.output.store].lifetime;
    const int64_t bytes = action.subgraph->memory().*part;
    changes.emplace_back(steps.begin, bytes);
    changes.emplace_back(std::max(steps.end, steps.begin + 1), -bytes);
  }
  std::ranges::sort(changes);
  int64_t held = 0;
  int64_t most = 0;
  for (const auto& [step, bytes] : changes) {
    held = CheckedAdd(held, bytes);
    most = std::max(most, held);
  }
  return most;
}

void CountMemory(Program& program, int threads) {
  int64_t working = 0;
  program.weight_bytes = MostHeldBySubgraphs(program, &SubgraphKernel::Memory::held);
  program.device_bytes = MostHeldBySubgraphs(program, &SubgraphKernel::Memory::device);
  program.resident_bytes = std::ssize(program.actions) * kActionBytes + program.folded_bytes;
  for (const Action& action : program.actions) {
    if (action.subgraph) {
      const SubgraphKernel::Memory memory = action.subgraph->memory();
      working = std::max(working, memory.working);
      program.resident_bytes += memory.resident;
    }
    if (!action.op) continue;
    program.scratch_bytes = std::max(program.scratch_bytes, action.op->ScratchBytes(threads));
    if (const std::optional<Packing> packing = action.op->packing()) {
      // The cache keeps a copy of a request's weights, to know them again.
      const Store& source = program.stores[action.inputs[packing->input].store];
      program.weight_bytes =
          CheckedAdd(program.weight_bytes, packing->bytes + (source.constant ? 0 : source.bytes()));
    }
  }
  const int64_t block =
      BufferPool::Footprint(CheckedAdd(program.arena_bytes, program.scratch_bytes));
  program.memory_bytes = CheckedAdd(block, CheckedAdd(program.weight_bytes, working));
}

class Compiler {
 public:
  Compiler(const Graph& graph, const Target& target, PortTransfers transfers)
      : graph_(
            FormChains(NormaliseInLoads(ComposeUpsampling(FusePointwise(ReplacePatterns(graph)))))),
        target_(target),
        transfers_(transfers),
        kernels_(graph_.nodes().size()) {
    const std::vector<int> uses = CountUses(graph_);
    for (size_t id = 0; id < uses.size(); ++id) {
      if (uses[id] > 0) kernels_[id] = ChooseKernel(graph_, graph_.nodes()[id], target_);
    }
  }

  Program Compile() {
    while (GiveUpSpareMemory()) {
    }
    Program program = FitOwnKernels();
    if (Fits(program) || !ShrinkSubgraphs(program.memory_bytes - target_.memory_budget)) {
      return program;
    }
    return FitOwnKernels();
  }

 private:
  bool Fits(const Program& program) const { return program.memory_bytes <= target_.memory_budget; }

  // `program` has its actions and no steps yet.
  Program Scheduled(Program program, int64_t slab_bytes) const {
    if (program.transfers.inputs == Transfer::kInOrder && !program.inputs.empty()) {
      program.streamed_input = UploadOrder(program).back();
    }
    TallyMoments(program);
    for (Action& action : program.actions) {
      if (action.op) action.label.algorithm = action.op->algorithm();
    }
    ScheduleSteps(program, target_.machine, graph_.team(), slab_bytes);
    PlaceStores(program);
    CountMemory(program, target_.threads);
    return program;
  }

  Program Unscheduled() const {
    Program program = BuildActions(graph_, kernels_, transfers_);
    program.folded_bytes = EvaluatedBytesInUse(graph_);
    UseShallowerSlabs(program);
    UseLighterWeights(program);
    return program;
  }

  int64_t DeepSlabBytes() const { return kSlabBytesPerThread * std::max(target_.threads, 2); }

  // Each attempt gives up a little more: the free order of chunks, deep slabs, fast algorithms.
  Program FitOwnKernels() const {
    Program program = Unscheduled();
    const int64_t slab_bytes = DeepSlabBytes();
    if (Program attempt = Scheduled(program, slab_bytes); Fits(attempt)) return attempt;
    if (program.transfers.inputs == Transfer::kAnyOrder) {
      program.transfers.inputs = Transfer::kInOrder;
      if (Program attempt = Scheduled(program, slab_bytes); Fits(attempt)) return attempt;
    }
    const std::vector<Replacement> savings = ListSavings(program);
    const auto with_savings = [&](size_t count) {
      Program leaner = program;
      for (size_t i = 0; i < count; ++i) leaner.actions[savings[i].action].op = savings[i].op;
      return Scheduled(std::move(leaner), kThinSlabBytes);
    };
    // Bisects for the fewest savings that fit.
    Program best = with_savings(savings.size());
    for (size_t low = 0, high = savings.size(); low < high && Fits(best);) {
      const size_t middle = (low + high) / 2;
      if (Program attempt = with_savings(middle); Fits(attempt)) {
        best = std::move(attempt);
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return best;
  }

  // Asks each subgraph to do with `excess` bytes less. Returns whether there is one.
  bool ShrinkSubgraphs(int64_t excess) {
    const std::vector<size_t> ids = Subgraphs();
    for (const size_t id : ids) Shrink(id, excess);
    return !ids.empty();
  }

  // Takes spare memory from the subgraphs if the best plan does not fit. Returns whether it did.
  bool GiveUpSpareMemory() {
    std::vector<size_t> ids = Subgraphs();
    std::erase_if(ids, [&](size_t id) { return MemoryOf(id).spare == 0; });
    if (ids.empty()) return false;
    const int64_t excess =
        Scheduled(Unscheduled(), DeepSlabBytes()).memory_bytes - target_.memory_budget;
    if (excess <= 0) return false;
    for (const size_t id : ids) Shrink(id, std::min(excess, MemoryOf(id).spare));
    return true;
  }

  std::vector<size_t> Subgraphs() const {
    std::vector<size_t> ids;
    for (size_t id = 0; id < kernels_.size(); ++id) {
      if (dynamic_cast<const SubgraphKernel*>(kernels_[id].get())) ids.push_back(id);
    }
    return ids;
  }

  SubgraphKernel::Memory MemoryOf(size_t id) const {
    return static_cast<const SubgraphKernel&>(*kernels_[id]).memory();
  }

  void Shrink(size_t id, int64_t bytes) {
    Target tighter = target_;
    const SubgraphKernel::Memory memory = MemoryOf(id);
    tighter.memory_budget = std::max<int64_t>(memory.held + memory.working - bytes, 0);
    kernels_[id] = ChooseKernel(graph_, graph_.nodes()[id], tighter);
  }

  Graph graph_;
  Target target_;
  PortTransfers transfers_;
  std::vector<SlabProducerPtr> kernels_;  // For each node.
};

}  // namespace

Program CompileProgram(const Graph& graph, const Target& target, PortTransfers transfers) {
  return Compiler(graph, target, transfers).Compile();
}

}  // namespace cuboid
