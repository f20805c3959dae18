// A computation on tensors of known shapes, built node by node and then compiled into a Plan.
//
// Volumes inside a graph are channels-last, [N, D, H, W, C]. Other layouts exist only at the ports,
// where the copy that receives or sends a tensor also permutes it.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"
#include "kernels/simd/isa.h"

namespace cuboid {

using ValueId = int;
using Epilogue = EpilogueOf<ValueId>;
using ConstantPtr = std::shared_ptr<const Tensor>;

// A value and the node that makes it. Inputs always have smaller ids than their users.
struct Node {
  enum class Kind { kInput, kConstant, kOperator, kPointwise, kReshape, kConcat };

  Kind kind = Kind::kInput;
  TensorSpec spec;
  std::vector<ValueId> inputs;
  OperatorPtr op;
  Epilogue epilogue;
  ConstantPtr constant;

  // The inputs and the epilogue's operands.
  std::vector<ValueId> Operands() const;
};

// A tensor as the caller sees it. With its axes put in `order`, it has the same elements in the
// same sequence as `value`.
struct GraphPort {
  std::string name;
  TensorSpec spec;
  AxisOrder order;
  ValueId value = 0;
};

// A node whose inputs are all constants is evaluated as it is added, and becomes a constant.
class Graph {
 public:
  // Throws RESOURCE_EXHAUSTED from any call that takes the bytes of evaluated constants past
  // `folding_limit`.
  explicit Graph(const Machine& machine, const Team& team = {},
                 int64_t folding_limit = std::numeric_limits<int64_t>::max());

  // The value has the shape `value_shape`, which must hold as many elements as `spec`.
  ValueId AddInput(std::string name, TensorSpec spec, AxisOrder order, Shape value_shape);
  ValueId AddInput(std::string name, const TensorSpec& spec);
  // The caller sees the shape `shape`, which must hold as many elements as the value.
  void AddOutput(std::string name, ValueId value, Shape shape, AxisOrder order);
  void AddOutput(std::string name, ValueId value);

  // Plans that are given the same pointer share its packed form.
  ValueId AddConstant(ConstantPtr constant);
  ValueId Add(OperatorPtr op, std::vector<ValueId> inputs);
  // FP32, of any rank. Compiling merges it into the node before it where that is possible.
  ValueId AddPointwise(ValueId input, const Epilogue& epilogue);
  // Costs no copy, but needs the whole tensor at once unless it keeps the number of planes.
  ValueId AddReshape(ValueId input, Shape shape);
  // Joins along the last axis. The inputs are written in place where their operators allow it.
  ValueId AddConcat(std::vector<ValueId> inputs);

  const Machine& machine() const { return machine_; }
  const Team& team() const { return team_; }
  TensorSpec spec(ValueId value) const { return nodes_[value].spec; }
  // Null unless the value is a constant.
  ConstantPtr constant(ValueId value) const { return nodes_[value].constant; }
  int64_t folded_bytes() const { return folded_bytes_; }

  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<GraphPort>& inputs() const { return inputs_; }
  const std::vector<GraphPort>& outputs() const { return outputs_; }
  std::vector<GraphPort>& mutable_inputs() { return inputs_; }
  std::vector<GraphPort>& mutable_outputs() { return outputs_; }

 private:
  friend class PointwiseFusion;

  ValueId Append(Node node);
  ConstantPtr Evaluate(const Node& node);

  Machine machine_;
  Team team_;
  int64_t folding_limit_;
  int64_t folded_bytes_ = 0;
  std::vector<Node> nodes_;
  std::vector<GraphPort> inputs_;
  std::vector<GraphPort> outputs_;
};

}  // namespace cuboid
