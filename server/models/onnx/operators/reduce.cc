// Reductions and running totals along axes.
#include <algorithm>
#include <numeric>

#include "kernels/ops/reduce/accumulate.h"
#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

AxisOrder AskedAxes(const BoundNode& call) {
  const AxisOrder axes = AxesOf(call.Integers(1, "axes"), call[0].rank());
  return axes.empty() && !call.Flag("noop_with_empty_axes") ? IdentityOrder(call[0].rank()) : axes;
}

// Reduces `x`, which has the first input's shape, along the axes that the node names.
Value ReduceAsAsked(const BoundNode& call, const Value& x, Reduction reduction) {
  const AxisOrder axes = AskedAxes(call);
  const Value result = ReduceAxes(call.builder, x, axes, reduction);
  return call.Flag("keepdims", true) ? result : WithoutAxes(result, axes);
}

template <Reduction kReduction>
Values Reduce(const BoundNode& call) {
  // The largest of no elements is the least value of the wider type that they are reduced in.
  const DataType type = call[0].type;
  Require(kReduction == Reduction::kSum || kReduction == Reduction::kProduct || IsFloat(type) ||
              type == ComputeType(type) || ElementCount(call[0].shape) > 0,
          "an empty ", type, " tensor is not supported");
  return {ReduceAsAsked(call, call[0], kReduction)};
}

// after(the sum of before(x)), where a square stands for kMul.
template <Function kBefore, Function... kAfter>
Values ReduceSumOf(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value terms = builder.Apply(kBefore, Values(kBefore == Function::kMul ? 2 : 1, x));
  Value sum = ReduceAsAsked(call, terms, Reduction::kSum);
  ((sum = builder.Apply(kAfter, {sum})), ...);
  return {builder.Cast(sum, call[0].type)};
}

Values ReduceLogSum(const BoundNode& call) {
  const Value sum = ReduceAsAsked(call, Widened(call.builder, call[0]), Reduction::kSum);
  return {call.builder.Cast(call.builder.Apply(Function::kLog, {sum}), call[0].type)};
}

// Taken about the largest term, so that none overflows.
Values ReduceLogSumExp(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value largest = ReduceAxes(builder, x, AskedAxes(call), Reduction::kMax);
  const Value zero = builder.Scalar(x.type, 0);
  const Value finite =
      builder.Apply(Function::kEqual, {builder.Apply(Function::kSub, {largest, largest}), zero});
  const Value centre = Select(builder, finite, largest, zero);
  const Value terms = builder.Apply(Function::kExp, {builder.Apply(Function::kSub, {x, centre})});
  const Value logarithm =
      builder.Apply(Function::kLog, {ReduceAsAsked(call, terms, Reduction::kSum)});
  return {builder.Cast(builder.Apply(Function::kAdd, {logarithm, Reshape(centre, logarithm.shape)}),
                       call[0].type)};
}

template <Reduction kReduction>
Values GlobalPool(const BoundNode& call) {
  Require(call[0].rank() >= 2, "the input must have a batch axis and a channel axis");
  return {ReduceAxes(call.builder, call[0], AxesFrom(2, call[0].rank()), kReduction)};
}

template <bool kSmallest>
Values ArgExtreme(const BoundNode& call) {
  Builder& builder = call.builder;
  const int axis = AxisOf(call.Get<int64_t>("axis"), call[0].rank());
  Value x = Widened(builder, call[0]);
  if (kSmallest) {
    // Flipping an integer's bits reverses the order too, and never overflows.
    const Value ones = builder.Cast(builder.Integers({-1}), x.type);
    x = builder.Apply(IsFloat(x.type) ? Function::kMul : Function::kBitXor, {x, ones});
  }
  const Value result = builder.AlongAxis(x, op::ArgMax{axis, call.Flag("select_last_index")});
  return {call.Flag("keepdims", true) ? result : WithoutAxes(result, {axis})};
}

template <bool kProduct>
Values Accumulate(const BoundNode& call) {
  Require(ElementCount(call[1].shape) == 1, "the axis must be a single number");
  const int axis = AxisOf(call.Integers(1)[0], call[0].rank());
  const op::Accumulate node = {axis, kProduct, call.Flag("exclusive"), call.Flag("reverse")};
  return {call.builder.Cast(call.builder.AlongAxis(Widened(call.builder, call[0]), node),
                            call[0].type)};
}

}  // namespace

AxisOrder AxesFrom(int first, int end) {
  AxisOrder axes(end - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Value WithoutAxes(const Value& x, const AxisOrder& axes) {
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::count(axes.begin(), axes.end(), axis) == 0) shape.push_back(x.shape[axis]);
  }
  return Reshape(x, shape);
}

Value ReduceAxes(Builder& builder, const Value& x, AxisOrder axes, Reduction reduction) {
  const bool inexact = reduction == Reduction::kMean && !IsFloat(x.type);
  Value result = builder.Settled(inexact ? builder.Cast(x, DataType::kFp64) : Widened(builder, x));
  // From the fastest axis in memory to the slowest, so that a volume shrinks plane by plane.
  std::sort(axes.begin(), axes.end(),
            [&](int a, int b) { return result.StoredAxis(a) > result.StoredAxis(b); });
  for (const int axis : axes) {
    if (x.shape[axis] == 1) continue;
    result = builder.AlongAxis(result, op::Reduce{axis, reduction});
  }
  return builder.Cast(result, x.type);
}

template <>
Rules RulesIn<"reduce">() {
  const std::vector<AttributeRule> reducing = {
      {"axes", AttributeRule::Kind::kIntegers}, {"keepdims"}, {"noop_with_empty_axes"}};
  const std::vector<AttributeRule> finding = {{"axis"}, {"keepdims"}, {"select_last_index"}};
  const std::vector<AttributeRule> running = {{"exclusive"}, {"reverse"}};
  return {
      {"ArgMax", "T", ArgExtreme<false>, finding},
      {"ArgMin", "T", ArgExtreme<true>, finding},
      {"CumProd", "TS", Accumulate<true>, running},
      {"CumSum", "TS", Accumulate<false>, running},
      {"GlobalAveragePool", "T", GlobalPool<Reduction::kMean>},
      {"GlobalMaxPool", "T", GlobalPool<Reduction::kMax>},
      {"ReduceL1", "Ts", ReduceSumOf<Function::kAbs>, reducing},
      {"ReduceL2", "Ts", ReduceSumOf<Function::kMul, Function::kSqrt>, reducing},
      {"ReduceLogSum", "Ts", ReduceLogSum, reducing},
      {"ReduceLogSumExp", "Ts", ReduceLogSumExp, reducing},
      {"ReduceMax", "Ts", Reduce<Reduction::kMax>, reducing},
      {"ReduceMean", "Ts", Reduce<Reduction::kMean>, reducing},
      {"ReduceMin", "Ts", Reduce<Reduction::kMin>, reducing},
      {"ReduceProd", "Ts", Reduce<Reduction::kProduct>, reducing},
      {"ReduceSum", "Ts", Reduce<Reduction::kSum>, reducing},
      {"ReduceSumSquare", "Ts", ReduceSumOf<Function::kMul>, reducing},
  };
}

}  // namespace cuboid::importer
