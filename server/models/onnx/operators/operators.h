// What the files of this folder share. Each of them lowers some ONNX operators to nodes of a Graph,
// ends with their rules, and has one line in table.cc.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/ops/loops/tiles.h"
#include "kernels/ops/reduce/reduce.h"
#include "server/models/onnx/rules.h"

namespace cuboid::importer {

using Rules = std::vector<Rule>;

// Lets a string be a template's argument.
template <size_t kSize>
struct FileName {
  constexpr FileName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize] = {};
};

// The file NAME.cc defines RulesIn<"NAME">, and so needs no header of its own.
template <FileName>
Rules RulesIn();

// From arithmetic.cc.

// x in its ComputeType.
Value Widened(Builder& builder, const Value& x);
// As Builder::Apply, but where it can as a node that merges into the one before it.
Value Arithmetic(Builder& builder, Function function, Value a, Value b);
// x * scale + shift, where both have one value for each channel (axis 1).
Value ScaleChannels(Builder& builder, const Value& x, const Value& scale, const Value& shift);

// From logic.cc: `chosen` where the condition is not zero, else `other`.
Value Select(Builder& builder, const Value& condition, const Value& chosen, const Value& other);

// From matmul.cc: NumPy's matmul, in the ComputeType.
Value Product(Builder& builder, const Value& a, const Value& b, bool transpose_b);

// From ranges.cc: 0, 1, ... as INT64, in one axis or along `axis` of `rank` axes.
Value Positions(Builder& builder, int64_t count, int axis = 0, int rank = 1);

// From reduce.cc.

AxisOrder AxesFrom(int first, int end);
// The reduced axes stay, with length 1.
Value ReduceAxes(Builder& builder, const Value& x, AxisOrder axes, Reduction reduction);
// Drops axes of length 1.
Value WithoutAxes(const Value& x, const AxisOrder& axes);

// From slice.cc.

// Counts a negative index from the end, then clamps it.
int64_t Bound(int64_t index, int64_t length, int64_t low, int64_t high);
Value Part(Builder& builder, const Value& x, int axis, int64_t start, int64_t size);
Value Concatenate(Builder& builder, const Values& inputs, int64_t axis_from_either_end);

}  // namespace cuboid::importer
