// Small questions about nodes, which several rules ask.
#pragma once

#include <optional>

#include "kernels/graph/graph.h"
#include "kernels/ops/elementwise/elementwise.h"

namespace cuboid::rewrites {

// Whether the node applies this function to FP32 operands.
bool Applies(const Node& node, Function function);

// The number that every element of a small FP32 constant is, if there is one.
std::optional<float> UniformValue(const Graph& graph, ValueId value);

// The first value up the chain of reshapes that keep the length of the last axis.
ValueId BeforeReshapes(const Graph& graph, ValueId value);

// A value and a number that it is multiplied by, or that is added to it.
struct WithNumber {
  ValueId value;
  float number;
};
// These find it, if that is all that the node does. Division counts as multiplication.
std::optional<WithNumber> AsScaled(const Graph& graph, ValueId value);
std::optional<WithNumber> AsShifted(const Graph& graph, ValueId value);

}  // namespace cuboid::rewrites
