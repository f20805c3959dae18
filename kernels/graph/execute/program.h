// A compiled graph. Its stores are the memory for the values, each a ring that holds only as many
// planes as are needed at once. Its actions fill the stores, one slab of planes in each step.
// The passes of compile/passes.h each fill in a part.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/graph/describe/graph.h"
#include "kernels/graph/execute/ports.h"
#include "kernels/graph/execute/subgraph.h"
#include "kernels/graph/plan/plan.h"

namespace cuboid {

// Memory for one value, or for several that are reshaped or concatenated from one another.
struct Store {
  enum class Kind { kArena, kConstant, kCallerInput, kCallerOutput };

  Kind kind = Kind::kArena;
  TensorSpec spec;
  int port = -1;
  ConstantPtr constant;

  // From ScheduleSteps: how many planes are in memory at once, and during which steps.
  int64_t capacity = 0;
  Range lifetime;
  bool is_cold = false;
  // How far it is written once a step is done, and how much of it is dead by then.
  struct Mark {
    int64_t step;
    int64_t planes;
  };
  std::vector<Mark> written;
  std::vector<Mark> released;
  // From PlaceStores.
  int64_t offset = 0;
  int64_t plane_gap = 0;  // Unused bytes after each plane.

  int64_t planes() const { return PlaneCount(spec.shape); }
  int64_t plane_bytes() const { return planes() == 0 ? 0 : spec.bytes() / planes() + plane_gap; }
  int64_t bytes() const { return capacity * plane_bytes(); }
};

// A value as an action reads or writes it.
struct Operand {
  int store = -1;
  int64_t byte_offset = 0;
  int64_t voxel_stride = 0;
  int64_t planes = 0;
  // Whether its planes are other than the store's, so that it exists only once the store is full.
  bool needs_whole_store = false;
  // The actions that write it.
  std::vector<int> producers;
};

// Receives an input, computes a node, or sends an output.
struct Action {
  enum class Kind { kReceive, kCompute, kSend };

  Kind kind = Kind::kCompute;
  int64_t planes = 0;
  int port = -1;
  // For kCompute, one of these two.
  OperatorPtr op;
  std::shared_ptr<const SubgraphKernel> subgraph;
  std::vector<Operand> inputs;
  EpilogueOf<Operand> epilogue;
  Operand output;                  // Not for kSend.
  std::optional<Operand> tallies;  // A second output. See TallyLayout.
  int64_t slab_planes = 1;         // From ScheduleSteps. Its operator may round it.
  NodeLabel label;
  double flops = 0;

  const SlabProducer* kernel() const {
    return op ? static_cast<const SlabProducer*>(op.get()) : subgraph.get();
  }
};

// How tensors cross a program's ports. The two sides differ where another stage comes before or
// after, because stages hand each other whole tensors.
struct PortTransfers {
  Transfer inputs = Transfer::kWhole;
  bool sends_chunks = false;
};

struct Program {
  PortTransfers transfers;
  std::vector<PortLayout> inputs;
  std::vector<PortLayout> outputs;
  // For Transfer::kInOrder, the input that is not held whole.
  int streamed_input = -1;
  std::vector<Store> stores;
  std::vector<Action> actions;
  // From ScheduleSteps: whether slabs had to be deeper than wanted, to bound their number.
  bool has_too_many_planes = false;
  int64_t folded_bytes = 0;  // Of constants that were evaluated for this program alone.
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;  // Follows the arena.
  // As in PlanInfo. `weight_bytes` is the part of `memory_bytes` that is packed weights.
  int64_t memory_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t device_bytes = 0;
  int64_t resident_bytes = 0;

  // How many times its subgraphs run, for Progress.
  int64_t passes() const;
};

// Packed weights, one entry for each action.
using PackedWeights = std::vector<WeightCache::Packed>;

// The size of an action's packed weights if they come from a constant, and otherwise 0.
int64_t ConstantPackedBytes(const Program& program, const Action& action);
// Packs those, or finds them in the cache.
WeightCache::Packed PackConstant(const Team& team, const Program& program, const Action& action,
                                 const Bindings& bindings);

// Runs a program, which must outlive the execution. It packs whatever weights `packed` lacks, and
// lets go of each action's once that is done.
std::unique_ptr<Execution> StartProgram(const Program& program, Bindings bindings,
                                        PackedWeights packed = {});

}  // namespace cuboid
