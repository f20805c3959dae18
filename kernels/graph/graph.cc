#include "kernels/graph/graph.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/ops/elementwise/pointwise.h"
#include "kernels/ops/index/channel_copy.h"

namespace cuboid {
namespace {

Planes DensePlanes(const Tensor& tensor) {
  const Shape& shape = tensor.spec().shape;
  const int64_t planes = std::max<int64_t>(PlaneCount(shape), 1);
  return {const_cast<std::byte*>(tensor.data()), planes, tensor.spec().bytes() / planes,
          ChannelCount(shape)};
}

Planes RowPlanes(const Tensor& tensor) {
  const Shape& shape = tensor.spec().shape;
  return {const_cast<std::byte*>(tensor.data()), shape[0], shape[1] * SizeOf(DataType::kFp32),
          shape[1]};
}

void RunAllSlabs(const Operator& op, RunArguments arguments) {
  if (op.output().elements() == 0) return;
  const Buffer scratch(op.ScratchBytes(arguments.team.threads));
  arguments.scratch = scratch.data();
  const int64_t planes = PlaneCount(op.output().shape);
  for (int64_t begin = 0; begin < planes; begin = arguments.planes.end) {
    arguments.planes = {begin, op.SlabEnd(begin, planes)};
    op.Run(arguments);
  }
}

void RequirePort(const GraphPort& port, const TensorSpec& value) {
  const AxisOrder axes = IdentityOrder(port.spec.shape.size());
  Require(std::is_permutation(axes.begin(), axes.end(), port.order.begin(), port.order.end()) &&
              port.spec.bytes() == value.bytes(),
          "the tensor '", port.name, "' of shape ", port.spec.shape, " in the order ", port.order,
          " cannot stand for one of shape ", value.shape);
}

}  // namespace

std::vector<ValueId> Node::Operands() const {
  std::vector<ValueId> operands = inputs;
  epilogue.ForEach([&](ValueId value, bool) { operands.push_back(value); });
  return operands;
}

Graph::Graph(const Machine& machine, const Team& team, int64_t folding_limit)
    : machine_(machine), team_(team), folding_limit_(folding_limit) {}

ValueId Graph::AddInput(std::string name, TensorSpec spec, AxisOrder order, Shape value_shape) {
  const ValueId value =
      Append({.kind = Node::Kind::kInput, .spec = {spec.type, std::move(value_shape)}});
  inputs_.push_back({std::move(name), std::move(spec), std::move(order), value});
  RequirePort(inputs_.back(), nodes_[value].spec);
  return value;
}

ValueId Graph::AddInput(std::string name, const TensorSpec& spec) {
  return AddInput(std::move(name), spec, IdentityOrder(spec.shape.size()), spec.shape);
}

void Graph::AddOutput(std::string name, ValueId value, Shape shape, AxisOrder order) {
  outputs_.push_back(
      {std::move(name), {nodes_[value].spec.type, std::move(shape)}, std::move(order), value});
  RequirePort(outputs_.back(), nodes_[value].spec);
}

void Graph::AddOutput(std::string name, ValueId value) {
  const Shape& shape = nodes_[value].spec.shape;
  AddOutput(std::move(name), value, shape, IdentityOrder(shape.size()));
}

ValueId Graph::AddConstant(ConstantPtr constant) {
  TensorSpec spec = constant->spec();
  return Append(
      {.kind = Node::Kind::kConstant, .spec = std::move(spec), .constant = std::move(constant)});
}

ValueId Graph::Add(OperatorPtr op, std::vector<ValueId> inputs) {
  TensorSpec spec = op->output();
  return Append({Node::Kind::kOperator, std::move(spec), std::move(inputs), std::move(op)});
}

ValueId Graph::AddPointwise(ValueId input, const Epilogue& epilogue) {
  const TensorSpec result = spec(input);
  OperatorPtr op = PlanPointwise(machine_, result);
  const Shape shared = {1, ChannelCount(result.shape)};
  const Shape by_batch = {result.rank() == 5 ? result.shape[0] : 1, shared[1]};
  epilogue.ForEach([&](ValueId value, bool per_channel) {
    const auto& [type, shape] = nodes_[value].spec;
    Require(type == DataType::kFp32 &&
                (per_channel ? shape == shared || shape == by_batch : shape == result.shape),
            "a ", type, " operand of shape ", shape, " does not fit a result of shape ",
            result.shape);
  });
  Require(epilogue.slope.has_value() == (epilogue.activation.kind == Activation::Kind::kPRelu),
          "PRelu, and nothing else, takes a slope");
  return Append({Node::Kind::kPointwise, result, {input}, std::move(op), epilogue});
}

ValueId Graph::AddReshape(ValueId input, Shape shape) {
  const TensorSpec from = spec(input);
  if (shape == from.shape) return input;
  Require(ElementCount(shape) == from.elements(), "cannot reshape ", from.shape, " to ", shape);
  return Append({Node::Kind::kReshape, {from.type, std::move(shape)}, {input}});
}

ValueId Graph::AddConcat(std::vector<ValueId> inputs) {
  Require(!inputs.empty() && spec(inputs[0]).rank() > 0, "there is nothing to concatenate");
  if (inputs.size() == 1) return inputs[0];
  TensorSpec result = spec(inputs[0]);
  for (size_t i = 1; i < inputs.size(); ++i) {
    const TensorSpec part = spec(inputs[i]);
    Require(part.type == result.type && part.rank() == result.rank() &&
                std::equal(part.shape.begin(), part.shape.end() - 1, result.shape.begin()),
            "cannot join ", part.type, part.shape, " to ", result.type, result.shape,
            " along the last axis");
    result.shape.back() = CheckedAdd(result.shape.back(), part.shape.back());
  }
  return Append({Node::Kind::kConcat, std::move(result), std::move(inputs)});
}

ValueId Graph::Append(Node node) {
  const int64_t bytes = node.spec.bytes();
  const std::vector<ValueId> operands = node.Operands();
  const bool computed = node.kind != Node::Kind::kInput && node.kind != Node::Kind::kConstant;
  if (computed && std::all_of(operands.begin(), operands.end(),
                              [&](ValueId value) { return nodes_[value].constant != nullptr; })) {
    const int64_t working = node.op ? node.op->ScratchBytes(team_.threads) +
                                          node.op->packing().value_or(Packing{}).bytes
                                    : 0;
    if (bytes + working > folding_limit_ - folded_bytes_) {
      Fail(StatusCode::kResourceExhausted, "a constant of shape ", node.spec.shape,
           " takes the evaluated constants past ", folding_limit_, " bytes");
    }
    folded_bytes_ += bytes;
    node = {.kind = Node::Kind::kConstant, .spec = node.spec, .constant = Evaluate(node)};
  }
  nodes_.push_back(std::move(node));
  return static_cast<ValueId>(nodes_.size() - 1);
}

ConstantPtr Graph::Evaluate(const Node& node) {
  const auto result = std::make_shared<Tensor>(node.spec);
  if (node.spec.elements() == 0) return result;
  std::vector<Planes> inputs;
  inputs.reserve(node.inputs.size());
  for (const ValueId input : node.inputs) inputs.push_back(DensePlanes(*constant(input)));
  RunArguments arguments = {.team = team_, .inputs = inputs, .output = DensePlanes(*result)};

  if (node.kind == Node::Kind::kReshape) {
    std::copy_n(inputs[0].data, node.spec.bytes(), result->data());
  } else if (node.kind == Node::Kind::kConcat) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      arguments.inputs = std::span(inputs).subspan(i, 1);
      RunAllSlabs(*PlanChannelCopy(spec(node.inputs[i])), arguments);
      arguments.output.data += inputs[i].voxel_stride * SizeOf(node.spec.type);
    }
  } else {
    Buffer packed;
    if (const auto packing = node.op->packing()) {
      packed = Buffer(packing->bytes);
      node.op->Pack(team_, inputs[packing->input].data, packed.data());
      arguments.packed_weights = packed.data();
    }
    arguments.epilogue = node.epilogue.Map([&](ValueId value, bool per_channel) {
      return per_channel ? RowPlanes(*constant(value)) : DensePlanes(*constant(value));
    });
    RunAllSlabs(*node.op, arguments);
  }
  return result;
}

}  // namespace cuboid
