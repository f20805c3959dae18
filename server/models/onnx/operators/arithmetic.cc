// Arithmetic and the elementary functions. On FP32 volumes as much as possible becomes a pointwise
// node, which the compiler merges into the convolution before it.
#include <algorithm>
#include <utility>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

using Kind = Activation::Kind;

bool TakesEpilogue(Builder& builder, const Value& settled) {
  return settled.type == DataType::kFp32 && !builder.IsConstant(settled) &&
         builder.IsVolume(settled);
}

// Whether an operand that broadcasts to x is the same for all of x's voxels.
bool IsPerChannel(const Value& x, const Value& operand) {
  const Shape shape = Align(operand, x.rank()).shape;
  return std::all_of(shape.begin() + 2, shape.end(), [](int64_t size) { return size == 1; });
}

ValueId ChannelRows(Builder& builder, const Value& x, const Value& operand) {
  const Shape shape = Align(operand, x.rank()).shape;
  return builder.Plain(builder.Expand(Reshape(operand, {shape[0], shape[1]}), {1, x.shape[1]}));
}

Value Pointwise(Builder& builder, const Value& x, const Epilogue& epilogue) {
  return builder.WrapVolume(builder.graph().AddPointwise(builder.Volume(x), epilogue), x.rank());
}

// `x function y` as an epilogue on x, if it is one.
std::optional<Epilogue> AsEpilogue(Builder& builder, Function function, const Value& x,
                                   const Value& y) {
  if (y.type != x.type || BroadcastShape(x.shape, y.shape) != x.shape ||
      !TakesEpilogue(builder, x)) {
    return std::nullopt;
  }
  if (function == Function::kAdd && y.shape == x.shape) {
    return Epilogue{.residual = builder.Volume(y)};
  }
  if (!IsPerChannel(x, y)) return std::nullopt;
  const auto rows = [&](const Value& operand) { return ChannelRows(builder, x, operand); };
  switch (function) {
    case Function::kAdd:
      return Epilogue{.shift = rows(y)};
    case Function::kSub:
      return Epilogue{.shift = rows(builder.Apply(Function::kNeg, {y}))};
    case Function::kMul:
      return Epilogue{.scale = rows(y)};
    case Function::kPRelu:
      return Epilogue{.activation = {Kind::kPRelu}, .slope = rows(y)};
    default:
      // Multiplying by a reciprocal is not exact, which would show in a later Cast or Floor.
      return std::nullopt;
  }
}

template <Function kFunction>
Values Elementwise(const BoundNode& call) {
  if (!call.Has(1)) return {call.builder.Apply(kFunction, {call[0]})};
  return {Arithmetic(call.builder, kFunction, call[0], call[1])};
}

template <Function kFunction>
Values OfAllInputs(const BoundNode& call) {
  Value result = call[0];
  for (size_t i = 1; i < call.inputs.size(); ++i) {
    result = Arithmetic(call.builder, kFunction, result, call[i]);
  }
  return {result};
}

Values Mean(const BoundNode& call) {
  const Value sum = OfAllInputs<Function::kAdd>(call)[0];
  const Value count = call.builder.Scalar(sum.type, static_cast<double>(call.inputs.size()));
  return {call.builder.Apply(Function::kDiv, {sum, count})};
}

Values Reciprocal(const BoundNode& call) {
  return {call.builder.Apply(Function::kDiv, {call.builder.Scalar(call[0].type, 1), call[0]})};
}

Values Pow(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value& base = call[0];
  const Value& exponent = call[1];
  if (builder.IsConstant(exponent) && exponent.rank() <= base.rank() &&
      ElementCount(exponent.shape) == 1 && call.Numbers(1)[0] == 2) {
    return {builder.Apply(Function::kMul, {base, base})};
  }
  DataType type = ComputeType(base.type);
  if (type != ComputeType(exponent.type) && (IsFloat(base.type) || IsFloat(exponent.type))) {
    type = DataType::kFp64;
  }
  return {builder.Cast(
      builder.Apply(Function::kPow, {builder.Cast(base, type), builder.Cast(exponent, type)}),
      base.type)};
}

Values Mod(const BoundNode& call) {
  const Function function = call.Flag("fmod") ? Function::kTruncMod : Function::kFloorMod;
  return {call.builder.Apply(function, {call[0], call[1]})};
}

}  // namespace

Value Arithmetic(Builder& builder, Function function, Value a, Value b) {
  a = builder.Settled(a);
  b = builder.Settled(b);
  // The epilogue belongs to the larger operand, or else to the one that is made later.
  const auto weight = [&](const Value& value) {
    return std::tuple(TakesEpilogue(builder, value), ElementCount(value.shape), value.id);
  };
  const bool swap =
      (function == Function::kAdd || function == Function::kMul) && weight(b) > weight(a);
  const Value& x = swap ? b : a;
  if (const auto epilogue = AsEpilogue(builder, function, x, swap ? a : b)) {
    return Pointwise(builder, x, *epilogue);
  }
  return builder.Apply(function, {a, b});
}

Value Widened(Builder& builder, const Value& x) { return builder.Cast(x, ComputeType(x.type)); }

Value ScaleChannels(Builder& builder, const Value& x, const Value& scale, const Value& shift) {
  Require(x.rank() >= 2 && scale.shape == Shape{x.shape[1]} && shift.shape == scale.shape,
          "the scale and the bias must have one value for each channel");
  const auto rows = [&](const Value& operand) {
    Shape shape(x.rank(), 1);
    shape[1] = x.shape[1];
    return Reshape(builder.Cast(operand, x.type), shape);
  };
  const Value settled = builder.Settled(x);
  if (TakesEpilogue(builder, settled)) {
    return Pointwise(builder, settled,
                     {ChannelRows(builder, x, rows(scale)), ChannelRows(builder, x, rows(shift))});
  }
  return builder.Apply(Function::kAdd,
                       {builder.Apply(Function::kMul, {settled, rows(scale)}), rows(shift)});
}

template <>
Rules RulesIn<"arithmetic">() {
  return {
      {"Abs", "T", Elementwise<Function::kAbs>},
      {"Acos", "T", Elementwise<Function::kAcos>},
      {"Acosh", "T", Elementwise<Function::kAcosh>},
      {"Add", "TT", Elementwise<Function::kAdd>},
      {"Asin", "T", Elementwise<Function::kAsin>},
      {"Asinh", "T", Elementwise<Function::kAsinh>},
      {"Atan", "T", Elementwise<Function::kAtan>},
      {"Atanh", "T", Elementwise<Function::kAtanh>},
      {"Ceil", "T", Elementwise<Function::kCeil>},
      {"Cos", "T", Elementwise<Function::kCos>},
      {"Cosh", "T", Elementwise<Function::kCosh>},
      {"Div", "TT", Elementwise<Function::kDiv>},
      {"Erfc", "T", Elementwise<Function::kErfc>},
      {"Expm1", "T", Elementwise<Function::kExpm1>},
      {"Floor", "T", Elementwise<Function::kFloor>},
      {"Log", "T", Elementwise<Function::kLog>},
      {"Log1p", "T", Elementwise<Function::kLog1p>},
      {"Max", "T+", OfAllInputs<Function::kMax>},
      {"Mean", "T+", Mean},
      {"Min", "T+", OfAllInputs<Function::kMin>},
      {"Mod", "TT", Mod, {{"fmod"}}},
      {"Mul", "TT", Elementwise<Function::kMul>},
      {"Neg", "T", Elementwise<Function::kNeg>},
      {"Pow", "TT", Pow},
      {"Reciprocal", "T", Reciprocal},
      {"Round", "T", Elementwise<Function::kRound>},
      {"Sign", "T", Elementwise<Function::kSign>},
      {"Sin", "T", Elementwise<Function::kSin>},
      {"Sinh", "T", Elementwise<Function::kSinh>},
      {"Sqrt", "T", Elementwise<Function::kSqrt>},
      {"Sub", "TT", Elementwise<Function::kSub>},
      {"Sum", "T+", OfAllInputs<Function::kAdd>},
      {"Tan", "T", Elementwise<Function::kTan>},
  };
}

}  // namespace cuboid::importer
