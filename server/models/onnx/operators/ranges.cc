// Operators that count: ranges, and the masks that come from comparing positions.
#include <algorithm>
#include <cmath>

#include "kernels/ops/reduce/accumulate.h"
#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Values RangeOf(const BoundNode& call) {
  Builder& builder = call.builder;
  const DataType type = call[0].type;
  for (size_t i = 0; i < 3; ++i) {
    Require(call[i].type == type && ElementCount(call[i].shape) == 1,
            "the start, the limit and the step must be single numbers of one type");
  }
  const auto step = call.Numbers(2)[0];
  Require(step != 0, "the step may not be 0");
  const DataType wide = IsFloat(type) ? DataType::kFp64 : DataType::kInt64;
  const auto exact = [&](size_t i) { return builder.Cast(Reshape(call[i], {}), wide); };
  const Value span = builder.Apply(Function::kSub, {exact(1), exact(0)});
  const double count = std::ceil(builder.Read(span, DataType::kFp64)->values<double>()[0] / step);
  Require(count <= static_cast<double>(kMaxSize), "a range of ", count, " numbers is not possible");
  const Value steps =
      builder.Cast(Positions(builder, static_cast<int64_t>(std::max(count, 0.0))), wide);
  const Value offsets = builder.Apply(Function::kMul, {steps, exact(2)});
  return {builder.Cast(builder.Apply(Function::kAdd, {offsets, exact(0)}), type)};
}

// For each element of the last two axes, its column less its row.
Value Diagonals(Builder& builder, const Value& x) {
  Require(x.rank() >= 2, "the input must have at least two axes");
  const int64_t rows = x.shape[x.rank() - 2];
  return builder.Apply(Function::kSub,
                       {Positions(builder, x.shape.back()), Positions(builder, rows, 0, 2)});
}

Values EyeLike(const BoundNode& call) {
  Builder& builder = call.builder;
  Require(call[0].rank() == 2, "the input must be a matrix");
  const Value ones = builder.Apply(
      Function::kEqual, {Diagonals(builder, call[0]), builder.Integers({call.Get<int64_t>("k")})});
  const bool typed = call.node.attributes.contains("dtype");
  return {builder.Cast(ones, typed ? DataTypeFromOnnx(call.Get<int64_t>("dtype")) : call[0].type)};
}

Values Trilu(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value diagonals = Diagonals(builder, call[0]);
  const Value k = call.Has(1) ? Reshape(call[1], {}) : builder.Integers({0});
  const Value kept =
      builder.Apply(Function::kLessOrEqual,
                    call.Flag("upper", true) ? Values{k, diagonals} : Values{diagonals, k});
  return {Select(builder, kept, call[0], builder.Scalar(call[0].type, 0))};
}

Values OneHot(const BoundNode& call) {
  Builder& builder = call.builder;
  Require(ElementCount(call[1].shape) == 1 && call[2].shape == Shape{2},
          "it takes one depth and two values");
  const int64_t depth = builder.Read(call[1], DataType::kInt64)->values<int64_t>()[0];
  Require(depth > 0, "the depth must be positive");
  const int axis = AxisOf(call.Get<int64_t>("axis", -1), call[0].rank() + 1);
  Shape shape = call[0].shape;
  shape.insert(shape.begin() + axis, 1);
  const Value indices = Reshape(builder.Cast(call[0], DataType::kInt64), shape);
  const Value classes = Positions(builder, depth, axis, indices.rank());
  const Value from_the_end = builder.Apply(Function::kSub, {classes, builder.Integers({depth})});
  const Value hot =
      builder.Apply(Function::kMax, {builder.Apply(Function::kEqual, {indices, classes}),
                                     builder.Apply(Function::kEqual, {indices, from_the_end})});
  return {Select(builder, hot, Part(builder, call[2], 0, 1, 1), Part(builder, call[2], 0, 0, 1))};
}

}  // namespace

Value Positions(Builder& builder, int64_t count, int axis, int rank) {
  // As a running sum of ones, so that a long range counts against the plan's memory.
  Shape shape(rank, 1);
  shape[axis] = count;
  const Value ones = builder.Expand(builder.Integers({1}), {count});
  return Reshape(builder.AlongAxis(ones, op::Accumulate{.exclusive = true}), shape);
}

template <>
Rules RulesIn<"ranges">() {
  return {
      {"EyeLike", "D", EyeLike, {{"dtype"}, {"k"}}},
      {"OneHot", "TST", OneHot, {{"axis"}}},
      {"Range", "SSS", RangeOf, {{"stash_type", AttributeRule::Kind::kInteger, {"1"}}}},
      {"Trilu", "Tt", Trilu, {{"upper"}}},
  };
}

}  // namespace cuboid::importer
