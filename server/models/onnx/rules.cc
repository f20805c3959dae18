#include "server/models/onnx/rules.h"

#include <algorithm>
#include <cctype>
#include <utility>

namespace cuboid::importer {
namespace {

const AttributeRule& AttributeRuleFor(const Rule& rule, std::string_view name) {
  const auto found = std::find_if(rule.attributes.begin(), rule.attributes.end(),
                                  [&](const AttributeRule& each) { return each.name == name; });
  Require(found != rule.attributes.end(), "the attribute '", name, "' is not supported");
  return *found;
}

size_t PlaceAmongChoices(const AttributeRule& rule, const Attribute& value) {
  const auto* word = std::get_if<std::string>(&value);
  const std::string text = word != nullptr ? *word : StrCat(std::get<int64_t>(value));
  const auto found = std::find(rule.choices.begin(), rule.choices.end(), text);
  Require(found != rule.choices.end(), "the attribute '", rule.name, "' is ", text,
          ", which is not supported; it may be one of ", rule.choices);
  return found - rule.choices.begin();
}

void CheckAttributes(const Rule& rule, const NetworkNode& node) {
  for (const auto& [name, value] : node.attributes) {
    const AttributeRule& attribute = AttributeRuleFor(rule, name);
    Require(value.index() == static_cast<size_t>(attribute.kind), "the attribute '", name,
            "' has the wrong type");
    if (!attribute.choices.empty()) PlaceAmongChoices(attribute, value);
  }
  for (const AttributeRule& attribute : rule.attributes) {
    Require(!attribute.required || node.attributes.contains(attribute.name), "the attribute '",
            attribute.name, "' is missing");
  }
  if (rule.check != nullptr) rule.check(node);
}

}  // namespace

Shape BoundNode::Integers(size_t input) const {
  if (!Has(input)) return {};
  Require(!IsFloat((*this)[input].type), "input ", input, " must hold integers");
  const ConstantPtr tensor = builder.Read((*this)[input], DataType::kInt64);
  return {tensor->values<int64_t>().begin(), tensor->values<int64_t>().end()};
}

std::vector<double> BoundNode::Numbers(size_t input) const {
  if (!Has(input)) return {};
  const ConstantPtr tensor = builder.Read((*this)[input], DataType::kFp64);
  return {tensor->values<double>().begin(), tensor->values<double>().end()};
}

Shape BoundNode::Integers(size_t input, std::string_view attribute) const {
  Require(!Has(input) || !node.attributes.contains(attribute), "'", attribute,
          "' is given both as an attribute and as an input");
  return Has(input) ? Integers(input) : Get<Shape>(attribute);
}

size_t BoundNode::Choice(std::string_view name) const {
  const auto found = node.attributes.find(name);
  if (found == node.attributes.end()) return 0;
  return PlaceAmongChoices(AttributeRuleFor(RuleFor(node), name), found->second);
}

int AxisOf(int64_t axis, int rank) {
  Require(axis >= -rank && axis < rank, "there is no axis ", axis, " at rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

AxisOrder AxesOf(const Shape& axes, int rank) {
  AxisOrder result;
  for (const int64_t axis : axes) {
    const int place = AxisOf(axis, rank);
    Require(std::count(result.begin(), result.end(), place) == 0, "axis ", place, " comes twice");
    result.push_back(place);
  }
  return result;
}

char Rule::Role(size_t input) const {
  if (input >= inputs.size() || inputs[input] == '+') return 'T';
  return static_cast<char>(std::toupper(inputs[input]));
}

const Rule& RuleFor(const NetworkNode& node) {
  const Rule* rule = FindRule(node.op);
  Require(rule != nullptr, "the operator is not supported");
  return *rule;
}

void CheckNode(const NetworkNode& node) {
  const Rule& rule = RuleFor(node);
  CheckAttributes(rule, node);
  const bool variadic = rule.inputs.ends_with('+');
  const size_t count = variadic ? std::max<size_t>(node.inputs.size(), 1) : rule.inputs.size();
  Require(node.inputs.size() <= count, "it has ", node.inputs.size(), " inputs, but takes at most ",
          count);
  for (size_t i = 0; i < count; ++i) {
    const bool optional = !variadic && std::islower(rule.inputs[i]) != 0;
    Require(optional || (i < node.inputs.size() && !node.inputs[i].empty()), "input ", i,
            " is missing");
  }
  for (size_t i = 1; i < node.outputs.size() && !rule.many_outputs; ++i) {
    Require(node.outputs[i].empty(), "output ", i, " ('", node.outputs[i], "') is not supported");
  }
}

bool IsFilter(const NetworkNode& node, size_t input) { return RuleFor(node).Role(input) == 'F'; }

}  // namespace cuboid::importer
