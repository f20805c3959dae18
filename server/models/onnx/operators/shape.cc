// Operators that describe a tensor anew, or tell or repeat its shape.
#include <algorithm>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Values Identity(const BoundNode& call) { return {call[0]}; }

void CheckCast(const NetworkNode& node) {
  InContext("the attribute 'to'", [&] { DataTypeFromOnnx(node.Get<int64_t>("to")); });
}

Values Cast(const BoundNode& call) {
  return {call.builder.Cast(call[0], DataTypeFromOnnx(call.Get<int64_t>("to")))};
}

Values CastLike(const BoundNode& call) { return {call.builder.Cast(call[0], call[1].type)}; }

Values ShapeOf(const BoundNode& call) {
  const Shape& shape = call[0].shape;
  const int64_t rank = call[0].rank();
  const int64_t begin = Bound(call.Get<int64_t>("start"), rank, 0, rank);
  const int64_t end = Bound(call.Get("end", rank), rank, begin, rank);
  return {call.builder.Integers({shape.begin() + begin, shape.begin() + end})};
}

Values Size(const BoundNode& call) {
  return {Reshape(call.builder.Integers({ElementCount(call[0].shape)}), {})};
}

Values Dropout(const BoundNode& call) {
  Require(!call.Has(2) || call.Integers(2) == Shape{0},
          "training mode is not supported; export the model in eval() mode");
  if (call.node.outputs.size() < 2 || call.node.outputs[1].empty()) return {call[0]};
  return {call[0], call.builder.Expand(call.builder.Scalar(DataType::kBool, 1), call[0].shape)};
}

Values ConstantOfShape(const BoundNode& call) {
  const auto tensor = call.Get<ConstantPtr>("value");
  const Value element = tensor ? call.builder.Constant(tensor, tensor->spec().shape)
                               : call.builder.Scalar(DataType::kFp32, 0);
  return {call.builder.Expand(Reshape(element, {}), call.Integers(0))};
}

Values ReshapeTo(const BoundNode& call) {
  const Shape asked = call.Integers(1);
  RequireRank(asked);
  Shape shape = asked;
  for (size_t axis = 0; axis < shape.size() && !call.Flag("allowzero"); ++axis) {
    if (shape[axis] == 0) shape[axis] = call[0].shape[AxisOf(axis, call[0].rank())];
  }
  if (const auto open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    const int64_t known = ElementCount(shape);
    const int64_t elements = ElementCount(call[0].shape);
    Require(known > 0 && elements % known == 0, "the shape ", call[0].shape, " cannot become ",
            asked);
    *open = elements / known;
  }
  return {Reshape(call[0], shape)};
}

Values Flatten(const BoundNode& call) {
  const Value& x = call[0];
  const int64_t asked = call.Get<int64_t>("axis", 1);
  const int axis = asked == x.rank() ? x.rank() : AxisOf(asked, x.rank());
  const std::span<const int64_t> sizes = x.shape;
  return {Reshape(x, {ElementCount(sizes.first(axis)), ElementCount(sizes.subspan(axis))})};
}

Values Squeeze(const BoundNode& call) {
  const Value& x = call[0];
  const AxisOrder axes = AxesOf(call.Integers(1, "axes"), x.rank());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool listed = std::count(axes.begin(), axes.end(), axis) > 0;
    Require(!listed || x.shape[axis] == 1, "axis ", axis, " does not have length 1");
    if (axes.empty() ? x.shape[axis] != 1 : !listed) shape.push_back(x.shape[axis]);
  }
  return {Reshape(x, shape)};
}

Values Unsqueeze(const BoundNode& call) {
  const Shape asked = call.Integers(1, "axes");
  RequireRank(asked);
  AxisOrder axes = AxesOf(asked, call[0].rank() + static_cast<int>(asked.size()));
  std::sort(axes.begin(), axes.end());
  Shape shape = call[0].shape;
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return {Reshape(call[0], shape)};
}

Values Transpose(const BoundNode& call) {
  AxisOrder permutation = AxesOf(call.Get<Shape>("perm"), call[0].rank());
  if (permutation.empty()) {
    permutation = IdentityOrder(call[0].shape.size());
    std::reverse(permutation.begin(), permutation.end());
  }
  Require(permutation.size() == call[0].shape.size(), "'perm' must name every axis");
  return {call.builder.Transpose(call[0], permutation)};
}

Values Expand(const BoundNode& call) { return {call.builder.Expand(call[0], call.Integers(1))}; }

}  // namespace

template <>
Rules RulesIn<"shape">() {
  using enum AttributeRule::Kind;
  const AttributeRule axes = {"axes", kIntegers};
  // These two concern only 8-bit floating-point types.
  const AttributeRule saturate = {"saturate"};
  const AttributeRule round_mode = {"round_mode", kText};
  return {
      {"Cast", "T", Cast, {{.name = "to", .required = true}, saturate, round_mode}, CheckCast},
      {"CastLike", "TD", CastLike, {saturate, round_mode}},
      {"ConstantOfShape", "S", ConstantOfShape, {{"value", kTensor}}},
      // The ratio and the seed concern only training.
      {.op = "Dropout",
       .inputs = "Tds",
       .lower = Dropout,
       .attributes = {{"ratio", kNumber}, {"seed"}},
       .many_outputs = true},
      {"Expand", "TS", Expand},
      {"Flatten", "T", Flatten, {{"axis"}}},
      {"Identity", "T", Identity},
      {"Reshape", "TS", ReshapeTo, {{"allowzero"}}},
      {"Shape", "D", ShapeOf, {{"start"}, {"end"}}},
      {"Size", "D", Size},
      {"Squeeze", "Ts", Squeeze, {axes}},
      {"Transpose", "T", Transpose, {{"perm", kIntegers}}},
      {"Unsqueeze", "Ts", Unsqueeze, {axes}},
  };
}

}  // namespace cuboid::importer
