#include "server/models/onnx/channel_axis.h"

#include <algorithm>
#include <map>
#include <optional>

#include "server/models/onnx/rules.h"

namespace cuboid::importer {
namespace {

enum class Channels { kFirst, kLast };
using Findings = std::map<std::string, Channels>;

// Whether ONNX defines the node on [N, C, ...].
bool NeedsChannelsFirst(const NetworkNode& node) {
  return IsFilter(node, 1) || node.attributes.contains("kernel_shape") ||
         node.op == "BatchNormalization" || node.op == "InstanceNormalization";
}

// Where the channels are on the far side of a transpose, which `forward` says is its output.
std::optional<Channels> AcrossTranspose(const NetworkNode& node, Channels near, bool forward) {
  const auto perm = node.Get<Shape>("perm");
  const int64_t last = std::ssize(perm) - 1;
  if (last < 2) return std::nullopt;
  const int64_t axis = near == Channels::kFirst ? 1 : last;
  const int64_t far =
      forward ? std::find(perm.begin(), perm.end(), axis) - perm.begin() : perm[axis];
  if (far == 1) return Channels::kFirst;
  return far == last ? std::optional(Channels::kLast) : std::nullopt;
}

std::optional<Channels> Across(const NetworkNode& node, Channels near, bool forward,
                               bool through_reshapes) {
  if (node.op == "Transpose") return AcrossTranspose(node, near, forward);
  const bool reshapes = node.op == "Reshape" || node.op == "Flatten";
  if (node.op == "Shape" || (reshapes && !through_reshapes)) return std::nullopt;
  return near;
}

// Spreads what the convolutions show through the other nodes, towards the outputs or the inputs.
std::optional<Channels> Spread(const Network& network, const std::string& port, bool forward,
                               bool through_reshapes) {
  Findings found;
  for (size_t i = 0; i < network.nodes.size(); ++i) {
    const NetworkNode& node = network.nodes[forward ? i : network.nodes.size() - 1 - i];
    std::optional<Channels> far;
    if (NeedsChannelsFirst(node)) far = Channels::kFirst;
    for (const std::string& name : forward ? node.inputs : node.outputs) {
      const auto near = found.find(name);
      if (!far && near != found.end()) far = Across(node, near->second, forward, through_reshapes);
    }
    if (!far) continue;
    for (const std::string& name : forward ? node.outputs : node.inputs) {
      if (!name.empty()) found.emplace(name, *far);
    }
  }
  const auto known = found.find(port);
  return known == found.end() ? std::nullopt : std::optional(known->second);
}

// For a port that no transpose explains: whether only its last axis is as short as channels are.
bool LooksChannelsLast(const NetworkPort& port) {
  const auto is_short = [](int64_t size) { return size >= 1 && size <= 4; };
  return port.shape && port.shape->size() == 5 && is_short(port.shape->back()) &&
         !is_short((*port.shape)[1]);
}

}  // namespace

bool HasChannelsLast(const Network& network, const std::string& port) {
  for (const bool is_output : {false, true}) {
    const std::vector<NetworkPort>& ports = is_output ? network.outputs : network.inputs;
    const auto named = std::ranges::find(ports, port, &NetworkPort::name);
    if (named == ports.end()) continue;
    // A Reshape may stand for a transpose where there is one channel, so the port's own shape says
    // more than what lies beyond one.
    std::optional<Channels> found = Spread(network, port, is_output, /*through_reshapes=*/false);
    if (!found && LooksChannelsLast(*named)) return true;
    if (!found && is_output) found = Spread(network, port, is_output, /*through_reshapes=*/true);
    if (found) return *found == Channels::kLast;
    // An output that no convolution leads to is taken to be like the input.
    return is_output && !network.inputs.empty() && network.inputs[0].name != port &&
           HasChannelsLast(network, network.inputs[0].name);
  }
  return false;
}

}  // namespace cuboid::importer
