#include "server/models/onnx/lower.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "kernels/ops/loops/tiles.h"
#include "kernels/ops/reduce/channel_argmax.h"
#include "kernels/ops/reduce/reduce.h"
#include "server/models/onnx/channel_axis.h"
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

std::string FixedSizeAdvice(const Shape& given, const Shape& fitting, bool channels_last) {
  if (given.size() == 5 && fitting.size() == 4) {
    return "; to run it on a volume's slices, set the parameter slice_axis to 0, 1 or 2";
  }
  if (given.size() != fitting.size() || given.size() < 3) return "";
  const size_t channels = channels_last ? given.size() - 1 : 1;
  if (given[channels] != fitting[channels]) return "";
  if (given[0] != fitting[0]) return "; export the model with dynamic axes to lift that";
  const size_t depth = channels_last ? 1 : 2;
  const std::string window = given.size() == 5
                                 ? StrCat(", set the parameter window to ", fitting[depth], ",",
                                          fitting[depth + 1], ",", fitting[depth + 2])
                                 : "";
  return StrCat("; pad or crop it", window, ", or export the model with dynamic axes");
}

void RequireFits(const Network& network, const NetworkPort& port, const TensorSpec& spec) {
  Require(spec.type == port.type, "the input '", port.name, "' is ", spec.type, ", but must be ",
          port.type);
  RequireRank(spec.shape);
  if (!port.shape) return;
  const Shape& declared = *port.shape;
  Shape fitting = declared;
  for (size_t axis = 0; axis < std::min(declared.size(), spec.shape.size()); ++axis) {
    if (declared[axis] < 0) fitting[axis] = spec.shape[axis];
  }
  if (fitting == spec.shape) return;
  Fail(StatusCode::kInvalidArgument, "the input '", port.name, "' has the shape ", spec.shape,
       ", but the model takes ", declared,
       std::count(declared.begin(), declared.end(), -1) > 0 ? ", where -1 is any size" : "",
       FixedSizeAdvice(spec.shape, fitting, HasChannelsLast(network, port.name)));
}

// Halving an odd side and doubling it again gives another size than the skip connection has.
std::string StrideAdvice(const BoundNode& call) {
  static const Names kJoins = {"Add", "Concat", "Div", "Max", "Min", "Mul", "Sub"};
  if (!kJoins.contains(call.node.op) || !HasSpatialAxes(call[0].rank())) return "";
  const Shape& first = call[0].shape;
  for (const std::optional<Value>& other : call.inputs) {
    if (other->rank() != call[0].rank() || call.builder.IsConstant(*other) ||
        std::equal(first.begin() + 2, first.end(), other->shape.begin() + 2)) {
      continue;
    }
    return StrCat(". Each side may have to be a multiple of the network's total stride, such as ",
                  "16 or 32: pad or crop the input",
                  first.size() == 5 ? ", or set the parameter window to such a size" : "");
  }
  return "";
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
  Require(scores.shape[1] <= 1 << 16, "the parameter argmax takes at most 65536 channels, not ",
          scores.shape[1]);
  if (scores.type == DataType::kFp32 && HasSpatialAxes(scores.rank())) {
    return builder.WrapVolume(builder.graph().Add(op::ChannelArgMax{}, {builder.Volume(scores)}),
                              scores.rank());
  }
  const Value best =
      builder.AlongAxis(builder.Cast(scores, ComputeType(scores.type)), op::ArgMax{1});
  return builder.Cast(best, scores.shape[1] > 256 ? DataType::kUint16 : DataType::kUint8);
}

int ChannelAxis(const Network& network, const std::string& output, int rank) {
  return rank > 2 && HasChannelsLast(network, output) ? rank - 1 : 1;
}

Value Labels(Builder& builder, const Value& scores, int channel_axis) {
  if (channel_axis == 1) return ChannelArgMax(builder, scores);
  const AxisOrder to_last = ChannelsLast(scores.rank());
  return builder.Transpose(ChannelArgMax(builder, builder.Transpose(scores, InverseOrder(to_last))),
                           to_last);
}

class Lowering {
 public:
  Lowering(const Network& network, Graph& graph) : network_(network), builder_(graph) {}

  void AddInputs(const std::vector<RequestInput>& inputs) {
    const std::vector<std::string> deciding = ShapeDecidingInputs(network_);
    for (const RequestInput& input : inputs) {
      RequireFits(network_, FindPort(network_.inputs, input.name, "input"), input.spec);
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

  TensorSpec SpecOf(const std::string& name) { return {Find(name).type, Find(name).shape}; }

  // With `channel_axis`, the output is the index of the best score along that axis.
  void AddOutput(const std::string& name, std::optional<int> channel_axis) {
    builder_.graph().NameNextNodes(name);
    InContext(StrCat("output '", name, "'"), [&] {
      const Value value =
          builder_.Settled(channel_axis ? Labels(builder_, Find(name), *channel_axis) : Find(name));
      // The port gives it its shape. A reshape in the graph would wait for all of its planes.
      builder_.graph().AddOutput(name, builder_.Sequenced(value, value.order), value.shape,
                                 value.order);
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
    Value& value = values_[name] = builder_.Constant(weights.tensor, weights.shape);
    value.type = weights.type;
    return value;
  }

  void AddNode(const NetworkNode& node) {
    builder_.graph().NameNextNodes(node.name);
    BoundNode call = {builder_, node, network_.opset};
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
      Fail(error.code(), node.Label(), " cannot take ", inputs, ": ", error.what(),
           StrideAdvice(call));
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

std::string WhyNotScores(const Network& network, const std::string& name, const TensorSpec& output,
                         const std::vector<RequestInput>& inputs) {
  const Shape& shape = output.shape;
  const int channel_axis = ChannelAxis(network, name, output.rank());
  const auto has_its_voxels = [&](const RequestInput& input) {
    const Shape& volume = input.spec.shape;
    const int first = channel_axis == 1 ? 2 : 1;
    return volume.size() == 5 && std::equal(shape.begin() + 1, shape.end(), volume.begin() + first,
                                            volume.begin() + first + 3);
  };
  std::string_view reason;
  if (!IsFloat(output.type)) {
    reason = "holds labels already; leave argmax out";
  } else if (shape.size() < 2 || std::any_of(inputs.begin(), inputs.end(), has_its_voxels)) {
    reason = "has no channel axis; leave argmax out";
  } else if (shape[channel_axis] < 2) {
    reason =
        "has no second channel, so every label would be 0; leave argmax out, and compare "
        "the result with a threshold";
  } else {
    return "";
  }
  return StrCat("the parameter argmax needs class scores, but the output '", name, "' (",
                output.type, shape, ") ", reason);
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
  std::string refusal;
  bool any_scores = false;
  for (const std::string& name : outputs) {
    const TensorSpec spec = lowering.SpecOf(name);
    const int channel_axis = ChannelAxis(network, name, spec.rank());
    refusal = WhyNotScores(network, name, spec, inputs);
    any_scores = any_scores || refusal.empty();
    lowering.AddOutput(name,
                       argmax && refusal.empty() ? std::optional(channel_axis) : std::nullopt);
  }
  Require(!argmax || any_scores, refusal);
}

}  // namespace cuboid::importer
