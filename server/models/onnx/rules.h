// The supported ONNX operators. A rule says what a node may look like, which is checked when the
// model loads, and how to lower it, which happens for each input shape.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/base/status.h"
#include "server/models/onnx/builder.h"
#include "server/models/onnx/network.h"

namespace cuboid::importer {

// Puts "CONTEXT: " before the message of any Error that `work` throws.
template <typename Work>
auto InContext(const std::string& context, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    Fail(error.code(), context, ": ", error.what());
  }
}

// One node with its inputs, as a lowering function sees it.
struct BoundNode {
  Builder& builder;
  const NetworkNode& node;
  int64_t opset;
  std::vector<std::optional<Value>> inputs;

  bool Has(size_t input) const { return input < inputs.size() && inputs[input].has_value(); }
  const Value& operator[](size_t input) const { return inputs.at(input).value(); }

  // The values of an input that decides a shape. Empty if it is absent.
  Shape Integers(size_t input) const;
  std::vector<double> Numbers(size_t input) const;
  // A list that was an attribute in older opsets and is an input in newer ones.
  Shape Integers(size_t input, std::string_view attribute) const;

  template <typename T>
  T Get(std::string_view name, T otherwise = {}) const {
    return node.Get(name, otherwise);
  }
  bool Flag(std::string_view name, bool otherwise = false) const {
    return Get<int64_t>(name, otherwise ? 1 : 0) != 0;
  }
  // The place of a text attribute's value among its rule's choices, which is 0 if it is absent.
  size_t Choice(std::string_view name) const;
};

// Counts a negative axis from the end. Throws INVALID_ARGUMENT if there is no such axis.
int AxisOf(int64_t axis, int rank);
// The same for a list, in which no axis may come twice.
AxisOrder AxesOf(const Shape& axes, int rank);

using Values = std::vector<Value>;

struct AttributeRule {
  // In the order of Attribute's alternatives.
  enum class Kind { kInteger = 1, kNumber, kText, kIntegers, kTensor, kBranch };

  std::string_view name;
  Kind kind = Kind::kInteger;
  // The values that are supported, as text, with the default first. Empty for all.
  std::vector<std::string_view> choices;
  bool required = false;
};

struct Rule {
  std::string_view op;
  // A letter for each input: T for a tensor, F for a filter, S for one whose values decide a
  // shape, and D for one of which only the shape and type matter. Lower case is optional, and a
  // final + stands for any number of further tensors.
  std::string_view inputs;
  Values (*lower)(const BoundNode& call);
  std::vector<AttributeRule> attributes;
  // Throws for what the attributes' rules cannot express. May be null.
  void (*check)(const NetworkNode& node) = nullptr;
  bool many_outputs = false;

  // In upper case.
  char Role(size_t input) const;
};

// Null for an operator that is not supported. The rules are in the folder `operators`.
const Rule* FindRule(std::string_view op);
// Throws INVALID_ARGUMENT for an operator that is not supported.
const Rule& RuleFor(const NetworkNode& node);
// Throws INVALID_ARGUMENT, naming the input, output or attribute, unless the node fits its rule.
void CheckNode(const NetworkNode& node);
bool IsFilter(const NetworkNode& node, size_t input);

}  // namespace cuboid::importer
