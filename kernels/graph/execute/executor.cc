// Runs a program's steps one at a time.
#include <algorithm>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/graph/execute/program.h"
#include "kernels/graph/execute/step_order.h"
#include "kernels/graph/plan/timed_step.h"

namespace cuboid {
namespace {

const NodeLabel kPackingLabel = {"weights", "Pack"};

class ProgramExecution : public Execution {
 public:
  ProgramExecution(const Program& program, Bindings bindings, PackedWeights packed)
      : program_(program),
        bindings_(std::move(bindings)),
        memory_(bindings_.buffers->Borrow(program.arena_bytes + program.scratch_bytes)),
        packed_(std::move(packed)),
        runners_(program.actions.size()),
        order_(program),
        progress_{0, program.passes()} {
    packed_.resize(program.actions.size());
    if (program.transfers.inputs == Transfer::kWhole) return;
    for (const Action& action : program.actions) {
      if (action.kind != Action::Kind::kReceive) continue;
      receivers_.emplace_back(program.inputs[action.port], PlanesOf(action.output));
    }
  }

  State Step(const Team& team) override {
    team.CheckCancelled();
    if (order_.done()) return State::kDone;
    const auto [index, planes] = order_.current();
    const Action& action = program_.actions[index];
    if (action.kind == Action::Kind::kReceive) {
      if (!Receive(team, action, planes)) return State::kNeedsInput;
    } else if (action.kind == Action::Kind::kSend) {
      if (!Send(team, action, planes)) return State::kRunning;
    } else if (action.subgraph) {
      if (!RunSubgraph(team, action, planes, runners_[index])) return State::kRunning;
    } else if (!Compute(team, action, planes, packed_[index])) {
      return State::kRunning;
    }
    order_.Advance();
    return order_.done() ? State::kDone : State::kRunning;
  }

  void Feed(const Team& team, int input, const Box& box, const std::byte* data) override {
    Require(input >= 0 && input < std::ssize(receivers_), "there is no input ", input);
    // The receiving actions come first, in the order of the ports.
    const TimedStep timed(bindings_.profile, program_.actions[input].label);
    receivers_[input].Feed(team, box, data);
  }

  Progress progress() const override { return progress_; }

 private:
  // Only stores in the arena and the caller's outputs are ever written.
  std::byte* DataOf(const Store& store) const {
    switch (store.kind) {
      case Store::Kind::kConstant:
        return const_cast<std::byte*>(store.constant->data());
      case Store::Kind::kCallerInput:
        return const_cast<std::byte*>(bindings_.inputs[store.port]);
      case Store::Kind::kCallerOutput:
        return bindings_.outputs[store.port];
      default:
        return memory_->data() + store.offset;
    }
  }

  Planes PlanesOf(const Operand& operand) const {
    const Store& store = program_.stores[operand.store];
    const int64_t planes = std::max<int64_t>(operand.planes, 1);
    return {DataOf(store) + operand.byte_offset,
            operand.needs_whole_store ? planes : std::max<int64_t>(store.capacity, 1),
            store.spec.bytes() / planes + store.plane_gap, operand.voxel_stride};
  }

  // These and Compute return whether the step is finished.
  bool Receive(const Team& team, const Action& action, Range planes) {
    if (program_.transfers.inputs != Transfer::kWhole) {
      return receivers_[action.port].Await(planes.end);
    }
    const TimedStep timed(bindings_.profile, action.label);
    program_.inputs[action.port].Import(team, bindings_.inputs[action.port], planes,
                                        PlanesOf(action.output));
    return true;
  }

  bool Send(const Team& team, const Action& action, Range planes) {
    const PortLayout& layout = program_.outputs[action.port];
    const Planes ring = PlanesOf(action.inputs[0]);
    const bool is_whole = !program_.transfers.sends_chunks;
    if (is_whole && ring.data == bindings_.outputs[action.port]) return true;
    const TimedStep timed(bindings_.profile, action.label);
    if (is_whole) {
      layout.Export(team, ring, planes, bindings_.outputs[action.port]);
      return true;
    }
    if (unsent_.empty()) unsent_ = layout.Positions(planes);
    unsent_.begin = layout.SendChunk(team, ring, unsent_, *bindings_.sink, action.port);
    return unsent_.empty();
  }

  bool RunSubgraph(const Team& team, const Action& action, Range planes,
                   std::unique_ptr<SubgraphRunner>& runner) {
    if (!runner) runner = action.subgraph->Start(bindings_, action.label, progress_);
    if (!runner->Step(team, PlanesOf(action.inputs[0]), PlanesOf(action.output), planes)) {
      return false;
    }
    if (planes.end == action.planes) runner.reset();
    return true;
  }

  WeightCache::Packed Pack(const Team& team, const Action& action) const {
    const std::optional<Packing> packing = action.op->packing();
    if (!packing) return nullptr;
    const Store& store = program_.stores[action.inputs[packing->input].store];
    if (store.constant) return PackConstant(team, program_, action, bindings_);
    const TimedStep timed(bindings_.profile, kPackingLabel);
    return bindings_.weights->Get(team, *action.op,
                                  {DataOf(store), static_cast<size_t>(store.spec.bytes())});
  }

  bool Compute(const Team& team, const Action& action, Range planes, WeightCache::Packed& packed) {
    if (action.op->output().elements() == 0) return true;
    if (portion_ == 0) portions_ = CeilDiv(action.op->Portions(planes), team.threads);
    if (planes.begin == 0 && !packed) packed = Pack(team, action);
    const double share = static_cast<double>(planes.size()) / static_cast<double>(action.planes);
    const TimedStep timed(bindings_.profile, action.label,
                          action.flops * share / static_cast<double>(portions_));
    inputs_.clear();
    for (const Operand& input : action.inputs) inputs_.push_back(PlanesOf(input));
    action.op->Run({
        .team = team,
        .inputs = inputs_,
        .output = PlanesOf(action.output),
        .planes = planes,
        .scratch = memory_->data() + program_.arena_bytes,
        .packed_weights = packed ? packed->data() : nullptr,
        .epilogue =
            action.epilogue.Map([&](const Operand& value, bool) { return PlanesOf(value); }),
        .tallies = action.tallies ? std::optional(PlanesOf(*action.tallies)) : std::nullopt,
        .output_is_cold = program_.stores[action.output.store].is_cold,
        .portion = portion_,
        .portions = portions_,
    });
    if (++portion_ < portions_) return false;
    portion_ = 0;
    if (planes.end == action.planes) packed = nullptr;
    return true;
  }

  const Program& program_;
  Bindings bindings_;
  std::shared_ptr<Buffer> memory_;
  PackedWeights packed_;
  std::vector<std::unique_ptr<SubgraphRunner>> runners_;  // For each action.
  std::vector<InputReceiver> receivers_;                  // For each input port.
  std::vector<Planes> inputs_;
  StepOrder order_;
  Range unsent_;
  int64_t portion_ = 0;  // Of the current slab.
  int64_t portions_ = 1;
  Progress progress_;
};

}  // namespace

int64_t Program::passes() const {
  int64_t total = 0;
  for (const Action& action : actions) {
    if (action.subgraph) total = CheckedAdd(total, action.subgraph->passes());
  }
  return total;
}

int64_t ConstantPackedBytes(const Program& program, const Action& action) {
  if (!action.op || action.op->output().elements() == 0) return 0;
  const std::optional<Packing> packing = action.op->packing();
  return packing && program.stores[action.inputs[packing->input].store].constant ? packing->bytes
                                                                                 : 0;
}

WeightCache::Packed PackConstant(const Team& team, const Program& program, const Action& action,
                                 const Bindings& bindings) {
  const TimedStep timed(bindings.profile, kPackingLabel);
  const Operand& weights = action.inputs[action.op->packing().value().input];
  return bindings.weights->Get(team, *action.op, program.stores[weights.store].constant);
}

std::unique_ptr<Execution> StartProgram(const Program& program, Bindings bindings,
                                        PackedWeights packed) {
  return std::make_unique<ProgramExecution>(program, std::move(bindings), std::move(packed));
}

}  // namespace cuboid
