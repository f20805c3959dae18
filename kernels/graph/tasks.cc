// Gives every value a store, and every node that computes a task.
#include <optional>
#include <utility>

#include "kernels/graph/fusion.h"
#include "kernels/graph/program.h"
#include "kernels/ops/index/channel_copy.h"

namespace cuboid {
namespace {

class TaskBuilder {
 public:
  TaskBuilder(const Graph& graph, Transfer transfer)
      : graph_(graph), uses_(CountUses(graph)), operands_(uses_.size()), homes_(uses_.size()) {
    program_.transfer = transfer;
  }

  Program Build() {
    for (const GraphPort& port : graph_.inputs()) AddInput(port);
    PlanConcatenations();
    for (size_t id = 0; id < uses_.size(); ++id) {
      if (uses_[id] > 0) AddNode(static_cast<ValueId>(id));
    }
    for (const GraphPort& port : graph_.outputs()) AddOutput(port);
    return std::move(program_);
  }

 private:
  // The place in a concatenation where a value is computed.
  struct Home {
    ValueId concat;
    size_t part;
  };

  const Node& node(ValueId id) const { return graph_.nodes()[id]; }

  Operand NewStore(Store store) {
    Operand operand = {.store = static_cast<int>(program_.stores.size()),
                       .voxel_stride = ChannelCount(store.spec.shape),
                       .planes = store.planes()};
    program_.stores.push_back(std::move(store));
    return operand;
  }

  // Returns the task's output.
  Operand AddTask(Task task) {
    task.planes = task.output.planes;
    task.output.producers = {static_cast<int>(program_.tasks.size())};
    return program_.tasks.emplace_back(std::move(task)).output;
  }

  void AddInput(const GraphPort& port) {
    const TensorSpec& spec = node(port.value).spec;
    const int index = static_cast<int>(program_.inputs.size());
    const PortLayout& layout =
        program_.inputs.emplace_back(graph_.machine(), port, PlaneCount(spec.shape));
    if (program_.transfer == Transfer::kWhole && layout.is_identity()) {
      operands_[port.value] = NewStore({Store::Kind::kCallerInput, spec, index});
    } else {
      operands_[port.value] = AddTask(
          {.kind = Task::Kind::kReceive, .port = index, .output = NewStore({.spec = spec})});
    }
  }

  void AddOutput(const GraphPort& port) {
    const Operand& value = operands_[port.value];
    const int index = static_cast<int>(program_.outputs.size());
    const PortLayout& layout = program_.outputs.emplace_back(graph_.machine(), port, value.planes);
    Store& store = program_.stores[value.store];
    if (program_.transfer == Transfer::kWhole && layout.is_identity() &&
        store.kind == Store::Kind::kArena) {
      store.kind = Store::Kind::kCallerOutput;
      store.port = index;
    }
    program_.tasks.push_back(
        {.kind = Task::Kind::kSend, .planes = value.planes, .port = index, .inputs = {value}});
  }

  void PlanConcatenations() {
    std::vector<bool> must_be_dense(uses_.size());
    for (const GraphPort& port : graph_.outputs()) must_be_dense[port.value] = true;
    for (size_t id = 0; id < uses_.size(); ++id) {
      const Node& user = graph_.nodes()[id];
      if (uses_[id] == 0 || user.kind == Node::Kind::kConcat) continue;
      const bool takes_strides = user.op && user.op->TakesVoxelStrides();
      if (!takes_strides) {
        for (const ValueId input : user.inputs) must_be_dense[input] = true;
      } else if (const auto packing = user.op->packing()) {
        must_be_dense[user.inputs[packing->input]] = true;
      }
      user.epilogue.ForEach([&](ValueId value, bool per_channel) {
        if (per_channel) must_be_dense[value] = true;
      });
    }
    for (ValueId id = 0; id < std::ssize(uses_); ++id) {
      if (uses_[id] == 0 || node(id).kind != Node::Kind::kConcat) continue;
      operands_[id] = NewStore({.spec = node(id).spec});
      for (size_t part = 0; part < node(id).inputs.size(); ++part) {
        const ValueId input = node(id).inputs[part];
        const OperatorPtr& op = node(input).op;
        if (op && op->TakesVoxelStrides() && !must_be_dense[input] && !homes_[input]) {
          homes_[input] = {id, part};
        }
      }
    }
  }

  Operand PartOf(Home home) const {
    Operand operand = operands_[home.concat];
    for (size_t part = 0; part < home.part; ++part) {
      const TensorSpec& before = node(node(home.concat).inputs[part]).spec;
      operand.byte_offset += ChannelCount(before.shape) * SizeOf(before.type);
    }
    return operand;
  }

  void AddConcat(ValueId id) {
    for (size_t part = 0; part < node(id).inputs.size(); ++part) {
      const ValueId input = node(id).inputs[part];
      const std::optional<Home>& home = homes_[input];
      const Operand written = home && home->concat == id && home->part == part
                                  ? operands_[input]
                                  : AddTask({.op = PlanChannelCopy(node(input).spec),
                                             .inputs = {operands_[input]},
                                             .output = PartOf({id, part})});
      operands_[id].producers.push_back(written.producers[0]);
    }
  }

  void AddCompute(ValueId id) {
    const std::optional<Home>& home = homes_[id];
    Task task = {.op = node(id).op,
                 .output = home ? PartOf(*home) : NewStore({.spec = node(id).spec})};
    for (const ValueId input : node(id).inputs) task.inputs.push_back(operands_[input]);
    task.epilogue = node(id).epilogue.Map([&](ValueId value, bool per_channel) {
      Operand operand = operands_[value];
      if (per_channel) {
        operand.planes = node(value).spec.shape[0];
        operand.needs_whole_store = true;
      }
      return operand;
    });
    operands_[id] = AddTask(std::move(task));
  }

  void AddNode(ValueId id) {
    const TensorSpec& spec = node(id).spec;
    switch (node(id).kind) {
      case Node::Kind::kInput:
        break;
      case Node::Kind::kConstant:
        operands_[id] = NewStore({Store::Kind::kConstant, spec, -1, node(id).constant});
        break;
      case Node::Kind::kReshape: {
        Operand& view = operands_[id] = operands_[node(id).inputs[0]];
        view.needs_whole_store = view.needs_whole_store || view.planes != PlaneCount(spec.shape);
        view.planes = PlaneCount(spec.shape);
        view.voxel_stride = ChannelCount(spec.shape);
        break;
      }
      case Node::Kind::kConcat:
        AddConcat(id);
        break;
      case Node::Kind::kOperator:
      case Node::Kind::kPointwise:
        AddCompute(id);
        break;
    }
  }

  const Graph& graph_;
  std::vector<int> uses_;
  std::vector<Operand> operands_;
  std::vector<std::optional<Home>> homes_;
  Program program_;
};

}  // namespace

Program BuildTasks(const Graph& graph, Transfer transfer) {
  return TaskBuilder(graph, transfer).Build();
}

}  // namespace cuboid
