#include "server/models/onnx/windowed.h"

#include <algorithm>
#include <utility>

#include "kernels/graph/windows/sliding_window.h"
#include "kernels/ops/reduce/channel_argmax.h"
#include "server/models/onnx/builder.h"
#include "server/models/onnx/channel_axis.h"
#include "server/models/onnx/lower.h"

namespace cuboid::importer {
namespace {

// The order that puts the channels of a network's port last.
AxisOrder ToChannelsLast(const Network& network, const std::string& port, int rank) {
  return HasChannelsLast(network, port) ? IdentityOrder(rank) : ChannelsLast(rank);
}

// For a 2-D network, the axis of [1, D, H, W, C] that it does not see.
std::optional<int> SliceAxis(const Network& network, const std::string& input,
                             const Axes3& window) {
  const auto port = std::ranges::find(network.inputs, input, &NetworkPort::name);
  if (port == network.inputs.end() || !port->shape || port->shape->size() != 4) return std::nullopt;
  const auto thin = std::ranges::find(window, 1);
  Require(thin != window.end(),
          "the network is 2-D, so window must be 1 along the axis that "
          "counts the slices, but is ",
          Shape(window.begin(), window.end()));
  return static_cast<int>(thin - window.begin()) + 1;
}

// Changes only how the caller sees the port. Where the network is channels-last inside, it then
// reads and writes the windows' buffers in place.
void ShowAsVolume(const Network& network, GraphPort& port, std::optional<int> slice_axis) {
  if (port.spec.rank() != (slice_axis ? 4 : 5)) return;
  const AxisOrder order = ToChannelsLast(network, port.name, port.spec.rank());
  const AxisOrder places = InverseOrder(order);
  port.spec.shape = Permute(port.spec.shape, order);
  for (int& axis : port.order) axis = places[axis];
  if (!slice_axis) return;
  port.spec.shape.insert(port.spec.shape.begin() + *slice_axis, 1);
  for (int& axis : port.order) axis += axis >= *slice_axis ? 1 : 0;
  port.order.insert(port.order.begin() + 1, *slice_axis);
}

std::vector<int> ReadMirrorAxes(const ParameterReader& parameters) {
  const std::optional<Shape> listed = parameters.Integers("mirror_axes");
  if (!parameters.Flag("mirror").value_or(listed.has_value())) {
    if (listed) parameters.Refuse("mirror_axes", "left out where mirror is false");
    return {};
  }
  std::vector<int> axes;
  for (const int64_t axis : listed.value_or(Shape{0, 1, 2})) {
    if (axis < 0 || axis > 2) parameters.Refuse("mirror_axes", "a list of axes from 0 to 2");
    axes.push_back(static_cast<int>(axis));
  }
  return axes;
}

}  // namespace

std::optional<SlidingWindowOptions> ReadWindows(const ParameterReader& parameters) {
  using Blend = SlidingWindowOptions::Blend;
  using Rule = SlidingWindowOptions::Rule;
  const std::optional<Axes3> window = parameters.ThreeAxes("window");
  if (!window) {
    for (const char* name : {"overlap", "blend", "window_rule", "mirror", "mirror_axes"}) {
      if (parameters.Has(name)) parameters.Refuse(name, "given with the parameter window");
    }
    return std::nullopt;
  }
  SlidingWindowOptions options = {*window};
  options.overlap = parameters.Number("overlap").value_or(options.overlap);
  options.blend =
      parameters
          .Choice<Blend>("blend", {{"constant", Blend::kConstant}, {"gaussian", Blend::kGaussian}})
          .value_or(options.blend);
  options.rule =
      parameters.Choice<Rule>("window_rule", {{"monai", Rule::kMonai}, {"nnunet", Rule::kNnunet}})
          .value_or(options.rule);
  options.mirror_axes = ReadMirrorAxes(parameters);
  return options;
}

SlidingWindowOptions ReadSlices(const ParameterReader& parameters, const Network& network,
                                const RequestInput& volume) {
  const int64_t axis = parameters.Integer("slice_axis").value_or(-1);
  if (axis < 0 || axis > 2) parameters.Refuse("slice_axis", "0, 1 or 2");
  if (parameters.Has("window")) parameters.Refuse("slice_axis", "left out where window is given");
  const auto port = std::ranges::find(network.inputs, volume.name, &NetworkPort::name);
  if (port == network.inputs.end() || !port->shape || port->shape->size() != 4 ||
      volume.spec.rank() != 5) {
    parameters.Refuse("slice_axis", "left out unless a 2-D network is given a volume of rank 5");
  }
  const Shape shape = Permute(volume.spec.shape, ToChannelsLast(network, volume.name, 5));
  SlidingWindowOptions options = {{shape[1], shape[2], shape[3]}};
  options.window[axis] = 1;
  // The network sees the two axes after the first of length 1.
  Require(std::ranges::find(options.window, 1) == options.window.begin() + axis,
          "the slices across slice_axis ", axis, " are only one voxel wide");
  return options;
}

void LowerForWindow(const Network& network, const std::string& input, int64_t channels,
                    const Axes3& window, const std::vector<std::string>& outputs,
                    bool must_be_scores, Graph& graph) {
  const std::optional<int> slice_axis = SliceAxis(network, input, window);
  Shape shape = {1, window[0], window[1], window[2], channels};
  if (slice_axis) shape.erase(shape.begin() + *slice_axis);
  const AxisOrder order = ToChannelsLast(network, input, static_cast<int>(shape.size()));
  const std::vector<RequestInput> inputs = {
      {input, {DataType::kFp32, Permute(shape, InverseOrder(order))}}};
  Lower(network, inputs, outputs, /*argmax=*/false, graph);

  ShowAsVolume(network, graph.mutable_inputs()[0], slice_axis);
  for (GraphPort& port : graph.mutable_outputs()) {
    const std::string refusal = WhyNotScores(network, port.name, port.spec, inputs);
    Require(!must_be_scores || refusal.empty(), refusal,
            graph.outputs().size() > 1 ? ", or ask only for the other outputs" : "");
    ShowAsVolume(network, port, slice_axis);
  }
}

void LowerInWindows(const Network& network, const PlanRequest& request,
                    const SlidingWindowOptions& options, bool argmax, Graph& graph) {
  Require(request.inputs.size() == 1, "the parameter window needs a request of one input, not ",
          request.inputs.size());
  const RequestInput& input = request.inputs[0];
  Require(input.spec.type == DataType::kFp32 && input.spec.rank() == 5,
          "window needs an FP32 volume ",
          HasChannelsLast(network, input.name) ? "[N, D, H, W, C]" : "[N, C, D, H, W]",
          ", but the input is ", input.spec.type, input.spec.shape);
  const AxisOrder order = ToChannelsLast(network, input.name, 5);
  const Shape shape = Permute(input.spec.shape, order);
  CheckWindowOptions(options, {input.spec.type, shape});
  std::vector<Graph> networks = {graph};
  LowerForWindow(network, input.name, shape[4], options.window, request.outputs, argmax,
                 networks[0]);
  const std::vector<GraphPort> ports = networks[0].outputs();

  const ValueId volume = graph.AddInput(input.name, input.spec, order, shape);
  graph.NameNextNodes("windows");
  const std::vector<ValueId> scores =
      AddSlidingWindows(graph, volume, options, std::move(networks));
  for (size_t i = 0; i < scores.size(); ++i) {
    graph.NameNextNodes(ports[i].name);
    const ValueId result = argmax ? graph.Add(op::ChannelArgMax{}, {scores[i]}) : scores[i];
    const AxisOrder sent = ToChannelsLast(network, ports[i].name, 5);
    graph.AddOutput(ports[i].name, result, Permute(graph.spec(result).shape, InverseOrder(sent)),
                    sent);
  }
}

}  // namespace cuboid::importer
