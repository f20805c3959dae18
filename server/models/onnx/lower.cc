#include "server/models/onnx/lower.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "kernels/graph/layers.h"
#include "kernels/ops/generic/reduce.h"
#include "kernels/ops/generic/tiles.h"
#include "server/models/onnx/rules.h"

namespace cuboid::importer {
namespace {

using Names = std::set<std::string>;

// Such an input is part of the key of a cached plan.
constexpr int64_t kMaxDecidingBytes = int64_t{64} << 10;

bool GivesAny(const NetworkNode& node, const Names& names) {
  return std::any_of(node.outputs.begin(), node.outputs.end(), [&](const std::string& name) {
    return !name.empty() && names.contains(name);
  });
}

const NetworkPort& FindPort(const std::vector<NetworkPort>& ports, const std::string& name,
                            std::string_view role) {
  std::vector<std::string_view> names;
  for (const NetworkPort& port : ports) {
    if (port.name == name) return port;
    names.push_back(port.name);
  }
  Fail(StatusCode::kInvalidArgument, "the model has no ", role, " '", name, "'; it has ", names);
}

void RequireFits(const NetworkPort& port, const TensorSpec& spec) {
  Require(spec.type == port.type, "the input '", port.name, "' is ", spec.type, ", but must be ",
          port.type);
  RequireRank(spec.shape);
  if (!port.shape) return;
  Require(std::equal(spec.shape.begin(), spec.shape.end(), port.shape->begin(), port.shape->end(),
                     [](int64_t size, int64_t fixed) { return fixed < 0 || size == fixed; }),
          "the input '", port.name, "' has the shape ", spec.shape, ", but the model takes ",
          *port.shape, ", where -1 is any size");
}

// The order in which to store an input, so that the copy which receives it is its only one.
AxisOrder InputOrder(const Network& network, const std::string& name, int rank) {
  const bool has_windows =
      std::any_of(network.nodes.begin(), network.nodes.end(), [](const NetworkNode& node) {
        return IsFilter(node, 1) || node.attributes.contains("kernel_shape");
      });
  if (rank != 5 && !(HasSpatialAxes(rank) && has_windows)) return IdentityOrder(rank);
  for (const NetworkNode& node : network.nodes) {
    const size_t input =
        std::find(node.inputs.begin(), node.inputs.end(), name) - node.inputs.begin();
    if (input == node.inputs.size() || RuleFor(node).Role(input) == 'D') continue;
    // A network that starts by transposing takes channels-last data already.
    if (IsFilter(node, input) || node.op == "Transpose") return IdentityOrder(rank);
    break;
  }
  return ChannelsLast(rank);
}

Value ChannelArgMax(Builder& builder, const Value& scores) {
  Require(scores.rank() >= 2 && scores.shape[1] > 0 && scores.shape[1] <= 1 << 16,
          "the parameter argmax needs scores of the shape [N, C, ...] with 1 to 65536 channels, "
          "not ",
          scores.shape);
  if (scores.type == DataType::kFp32 && HasSpatialAxes(scores.rank())) {
    return builder.WrapVolume(AddChannelArgMax(builder.graph(), builder.Volume(scores)),
                              scores.rank());
  }
  const Value best = builder.AlongAxis(
      builder.Cast(scores, ComputeType(scores.type)), 1,
      [](const TensorSpec& spec, int axis) { return PlanArgMax(spec, axis, /*last=*/false); });
  return builder.Cast(best, scores.shape[1] > 256 ? DataType::kUint16 : DataType::kUint8);
}

class Lowering {
 public:
  Lowering(const Network& network, Graph& graph) : network_(network), builder_(graph) {}

  void AddInputs(const std::vector<RequestInput>& inputs) {
    const std::vector<std::string> deciding = ShapeDecidingInputs(network_);
    for (const RequestInput& input : inputs) {
      RequireFits(FindPort(network_.inputs, input.name, "input"), input.spec);
      Value value = AddPort(input);
      if (std::count(deciding.begin(), deciding.end(), input.name) > 0) value = ByValue(input);
      Require(values_.emplace(input.name, value).second, "the input '", input.name,
              "' is given twice");
    }
    for (const NetworkPort& port : network_.inputs) {
      Require(values_.contains(port.name) || network_.weights.contains(port.name), "the input '",
              port.name, "' is missing");
    }
  }

  void AddNodes(const std::vector<std::string>& outputs) {
    Names needed(outputs.begin(), outputs.end());
    for (auto node = network_.nodes.rbegin(); node != network_.nodes.rend(); ++node) {
      if (GivesAny(*node, needed)) needed.insert(node->inputs.begin(), node->inputs.end());
    }
    for (const NetworkNode& node : network_.nodes) {
      if (GivesAny(node, needed)) AddNode(node);
    }
  }

  void AddOutput(const std::string& name, bool argmax) {
    InContext(StrCat("output '", name, "'"), [&] {
      const Value value =
          builder_.Settled(argmax ? ChannelArgMax(builder_, Find(name)) : Find(name));
      const ValueId id =
          builder_.IsVolume(value) ? builder_.Volume(value) : builder_.Arranged(value, value.order);
      builder_.graph().AddOutput(name, id, value.shape, value.order);
    });
  }

 private:
  Value AddPort(const RequestInput& input) {
    const auto& [type, shape] = input.spec;
    const int rank = input.spec.rank();
    const AxisOrder order = InputOrder(network_, input.name, rank);
    const bool is_volume = HasSpatialAxes(rank) && order == ChannelsLast(rank);
    const ValueId id = builder_.graph().AddInput(input.name, input.spec, order,
                                                 is_volume ? VolumeShape(shape) : shape);
    return {type, shape, id, shape, order};
  }

  Value ByValue(const RequestInput& input) {
    const int64_t bytes = input.spec.bytes();
    Require(bytes <= kMaxDecidingBytes, "the input '", input.name, "' decides a shape, so it may ",
            "have at most ", kMaxDecidingBytes, " bytes, not ", bytes);
    Require(input.data != nullptr || bytes == 0, "the input '", input.name,
            "' decides a shape, so its data must come in the header");
    const auto tensor = std::make_shared<Tensor>(input.spec);
    std::copy_n(input.data, bytes, tensor->data());
    return builder_.Constant(tensor, input.spec.shape);
  }

  const Value& Find(const std::string& name) {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    const Weights& weights = network_.weights.at(name);
    return values_[name] = builder_.Constant(weights.tensor, weights.shape);
  }

  void AddNode(const NetworkNode& node) {
    Call call = {builder_, node, network_.opset};
    for (const std::string& name : node.inputs) {
      call.inputs.push_back(name.empty() ? std::nullopt : std::optional(Find(name)));
    }
    try {
      const Values results = RuleFor(node).lower(call);
      for (size_t i = 0; i < results.size(); ++i) {
        RequireRank(results[i].shape);
        values_[node.outputs[i]] = results[i];
      }
    } catch (const Error& error) {
      std::string inputs;
      for (const std::optional<Value>& input : call.inputs) {
        if (input) inputs += StrCat(inputs.empty() ? "" : ", ", input->type, input->shape);
      }
      Fail(error.code(), node.Label(), " cannot take ", inputs, ": ", error.what());
    }
  }

  const Network& network_;
  Builder builder_;
  std::map<std::string, Value> values_;
};

}  // namespace

std::vector<std::string> ShapeDecidingInputs(const Network& network) {
  Names deciding;
  for (auto node = network.nodes.rbegin(); node != network.nodes.rend(); ++node) {
    const Rule& rule = RuleFor(*node);
    const bool decides = GivesAny(*node, deciding);
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      if (rule.Role(i) == 'S' || (decides && rule.Role(i) != 'D')) deciding.insert(node->inputs[i]);
    }
  }
  std::vector<std::string> inputs;
  for (const NetworkPort& input : network.inputs) {
    if (deciding.contains(input.name)) inputs.push_back(input.name);
  }
  return inputs;
}

void Lower(const Network& network, const std::vector<RequestInput>& inputs,
           std::vector<std::string> outputs, bool argmax, Graph& graph) {
  Names asked;
  for (const std::string& name : outputs) {
    Require(asked.insert(FindPort(network.outputs, name, "output").name).second, "the output '",
            name, "' is asked for twice");
  }
  if (outputs.empty()) {
    for (const NetworkPort& port : network.outputs) outputs.push_back(port.name);
  }
  Lowering lowering(network, graph);
  lowering.AddInputs(inputs);
  lowering.AddNodes(outputs);
  for (const std::string& name : outputs) lowering.AddOutput(name, argmax);
}

}  // namespace cuboid::importer
