// If, where shapes decide the condition. Only the branch that is taken is lowered.
#include <map>
#include <string>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Values If(const BoundNode& call) {
  Require(ElementCount(call[0].shape) == 1, "the condition must be a single value");
  const auto branch = call.Get<BranchPtr>(call.Integers(0)[0] != 0 ? "then_branch" : "else_branch");
  std::map<std::string, Value> values;
  for (size_t i = 0; i < call.inputs.size(); ++i) values[call.node.inputs[i]] = call[i];
  const auto find = [&](const std::string& name) {
    Require(values.contains(name), "nothing in the branch gives '", name, "'");
    return values.at(name);
  };
  for (const NetworkNode& node : branch->nodes) {
    BoundNode inner = {call.builder, node, call.opset};
    for (const std::string& name : node.inputs) {
      inner.inputs.push_back(name.empty() ? std::nullopt : std::optional(find(name)));
    }
    const Values results = InContext(node.Label(), [&] { return RuleFor(node).lower(inner); });
    for (size_t i = 0; i < results.size(); ++i) {
      RequireRank(results[i].shape);
      values[node.outputs[i]] = results[i];
    }
  }
  Require(branch->outputs.size() == call.node.outputs.size(),
          "the branch must have as many outputs as the node");
  Values results;
  for (const std::string& name : branch->outputs) results.push_back(find(name));
  return results;
}

}  // namespace

template <>
Rules RulesIn<"branch">() {
  using enum AttributeRule::Kind;
  // The reader adds what the branches read from outside as further inputs.
  return {{.op = "If",
           .inputs = "S+",
           .lower = If,
           .attributes = {{"then_branch", kBranch, {}, true}, {"else_branch", kBranch, {}, true}},
           .many_outputs = true}};
}

}  // namespace cuboid::importer
