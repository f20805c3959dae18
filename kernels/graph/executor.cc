// Runs a program's steps one at a time.
#include <algorithm>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/graph/program.h"
#include "kernels/graph/step_order.h"

namespace cuboid {
namespace {

class ProgramExecution : public Execution {
 public:
  ProgramExecution(const Program& program, Bindings bindings)
      : program_(program),
        bindings_(std::move(bindings)),
        memory_(bindings_.buffers->Borrow(program.arena_bytes + program.scratch_bytes)),
        packed_(program.tasks.size()),
        order_(program) {
    if (program.transfer == Transfer::kWhole) return;
    for (const Task& task : program.tasks) {
      if (task.kind != Task::Kind::kReceive) continue;
      receivers_.emplace_back(program.inputs[task.port], PlanesOf(task.output));
    }
  }

  State Step(const Team& team) override {
    team.CheckCancelled();
    if (order_.done()) return State::kDone;
    const auto [index, planes] = order_.current();
    const Task& task = program_.tasks[index];
    if (task.kind == Task::Kind::kReceive) {
      if (!Receive(team, task, planes)) return State::kNeedsInput;
    } else if (task.kind == Task::Kind::kSend) {
      if (!Send(team, task, planes)) return State::kRunning;
    } else {
      Compute(team, task, planes, packed_[index]);
    }
    order_.Advance();
    return order_.done() ? State::kDone : State::kRunning;
  }

  void Feed(const Team& team, int input, const Box& box, const std::byte* data) override {
    Require(input >= 0 && input < std::ssize(receivers_), "there is no input ", input);
    receivers_[input].Feed(team, box, data);
  }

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
            store.spec.bytes() / planes, operand.voxel_stride};
  }

  // These two return whether the step is finished.
  bool Receive(const Team& team, const Task& task, Range planes) {
    if (program_.transfer != Transfer::kWhole) return receivers_[task.port].Await(planes.end);
    program_.inputs[task.port].Import(team, bindings_.inputs[task.port], planes,
                                      PlanesOf(task.output));
    return true;
  }

  bool Send(const Team& team, const Task& task, Range planes) {
    const PortLayout& layout = program_.outputs[task.port];
    const Planes ring = PlanesOf(task.inputs[0]);
    if (program_.transfer == Transfer::kWhole) {
      std::byte* output = bindings_.outputs[task.port];
      if (ring.data != output) layout.Export(team, ring, planes, output);
      return true;
    }
    if (unsent_.empty()) unsent_ = layout.Positions(planes);
    unsent_.begin = layout.SendChunk(team, ring, unsent_, *bindings_.sink, task.port);
    return unsent_.empty();
  }

  WeightCache::Packed PackedWeights(const Team& team, const Task& task) const {
    const std::optional<Packing> packing = task.op->packing();
    if (!packing) return nullptr;
    const Store& store = program_.stores[task.inputs[packing->input].store];
    if (store.constant) return bindings_.weights->Get(team, *task.op, store.constant);
    return bindings_.weights->Get(team, *task.op,
                                  {DataOf(store), static_cast<size_t>(store.spec.bytes())});
  }

  void Compute(const Team& team, const Task& task, Range planes, WeightCache::Packed& packed) {
    if (task.op->output().elements() == 0) return;
    if (planes.begin == 0) packed = PackedWeights(team, task);
    inputs_.clear();
    for (const Operand& input : task.inputs) inputs_.push_back(PlanesOf(input));
    task.op->Run({
        .team = team,
        .inputs = inputs_,
        .output = PlanesOf(task.output),
        .planes = planes,
        .scratch = memory_->data() + program_.arena_bytes,
        .packed_weights = packed ? packed->data() : nullptr,
        .epilogue = task.epilogue.Map([&](const Operand& value, bool) { return PlanesOf(value); }),
        .output_is_cold = program_.stores[task.output.store].is_cold,
    });
    if (planes.end == task.planes) packed = nullptr;
  }

  const Program& program_;
  Bindings bindings_;
  std::shared_ptr<Buffer> memory_;
  std::vector<WeightCache::Packed> packed_;  // For each task.
  std::vector<InputReceiver> receivers_;     // For each input port.
  std::vector<Planes> inputs_;
  StepOrder order_;
  Range unsent_;
};

}  // namespace

std::unique_ptr<Execution> StartProgram(const Program& program, Bindings bindings) {
  return std::make_unique<ProgramExecution>(program, std::move(bindings));
}

}  // namespace cuboid
