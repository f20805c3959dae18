// Arithmetic, activations and matrix products. On FP32 volumes as much as possible becomes a
// pointwise node, which the compiler merges into the convolution before it.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/ops/loops/tiles.h"
#include "kernels/ops/matmul/matmul.h"
#include "server/models/onnx/rules.h"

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

template <Function kFunction>
Values Elementwise(const Call& call) {
  if (!call.Has(1)) return {call.builder.Apply(kFunction, {call[0]})};
  return {Arithmetic(call.builder, kFunction, call[0], call[1])};
}

template <Function kFunction>
Values Extreme(const Call& call) {
  Value result = call[0];
  for (size_t i = 1; i < call.inputs.size(); ++i) {
    result = call.builder.Apply(kFunction, {result, call[i]});
  }
  return {result};
}

bool ComputesInFp32(const Value& x) { return ComputeType(x.type) == DataType::kFp32; }

Value Activate(Builder& builder, const Value& x, const Activation& activation) {
  Require(ComputesInFp32(x), "only FP32, FP16 and BF16 are supported");
  const Value wide = builder.Cast(x, DataType::kFp32);
  return builder.Cast(wide.With(builder.graph().AddPointwise(wide.id, {.activation = activation})),
                      x.type);
}

template <Kind kKind, Function kFunction>
Values Transcendental(const Call& call) {
  if (ComputesInFp32(call[0])) return {Activate(call.builder, call[0], {kKind})};
  return {call.builder.Apply(kFunction, {call[0]})};
}

Values Relu(const Call& call) {
  const Value& x = call[0];
  if (ComputesInFp32(x)) return {Activate(call.builder, x, {Kind::kRelu})};
  return {call.builder.Apply(Function::kMax, {x, call.builder.Scalar(x.type, 0)})};
}

Values LeakyRelu(const Call& call) {
  const Value& x = call[0];
  const float slope = call.Get("alpha", 0.01F);
  if (x.type != DataType::kFp64) return {Activate(call.builder, x, {Kind::kLeakyRelu, slope})};
  return {call.builder.Apply(Function::kPRelu, {x, call.builder.Scalar(x.type, slope)})};
}

Values PRelu(const Call& call) {
  Require(BroadcastShape(call[0].shape, call[1].shape) == call[0].shape,
          "the slope is larger than the input");
  if (call[0].type == DataType::kFp32 && call[1].type == DataType::kFp32 &&
      call.builder.IsConstant(call[1]) && ElementCount(call[1].shape) == 1) {
    const auto slope = static_cast<float>(call.Numbers(1)[0]);
    return {Activate(call.builder, call[0], {Kind::kLeakyRelu, slope})};
  }
  return Elementwise<Function::kPRelu>(call);
}

Values Elu(const Call& call) {
  return {Activate(call.builder, call[0], {Kind::kElu, call.Get("alpha", 1.0F)})};
}

Values Selu(const Call& call) {
  Builder& builder = call.builder;
  const Value elu =
      Activate(builder, Widened(builder, call[0]), {Kind::kElu, call.Get("alpha", 1.67326319F)});
  const Value gamma = builder.Scalar(elu.type, call.Get("gamma", 1.05070102F));
  return {builder.Cast(Arithmetic(builder, Function::kMul, elu, gamma), call[0].type)};
}

Values Mish(const Call& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value gate = Activate(builder, builder.Apply(Function::kSoftplus, {x}), {Kind::kTanh});
  return {builder.Cast(builder.Apply(Function::kMul, {x, gate}), call[0].type)};
}

Values Gelu(const Call& call) {
  const Kind kind = call.Choice("approximate") == 0 ? Kind::kGelu : Kind::kGeluTanh;
  return {Activate(call.builder, call[0], {kind})};
}

Value HardSigmoid(Builder& builder, const Value& x, double alpha, double beta) {
  const Value scaled = Arithmetic(builder, Function::kMul, x, builder.Scalar(x.type, alpha));
  return Activate(builder,
                  Arithmetic(builder, Function::kAdd, scaled, builder.Scalar(x.type, beta)),
                  {Kind::kClip, 0, 1});
}

Values HardSigmoid(const Call& call) {
  return {HardSigmoid(call.builder, call[0], call.Get("alpha", 0.2F), call.Get("beta", 0.5F))};
}

Values HardSwish(const Call& call) {
  const Value gate = HardSigmoid(call.builder, call[0], 1.0 / 6, 0.5);
  return {call.builder.Apply(Function::kMul, {call[0], gate})};
}

Values Clip(const Call& call) {
  Builder& builder = call.builder;
  bool known = ComputesInFp32(call[0]);
  for (const size_t i : {1, 2}) {
    if (!call.Has(i)) continue;
    Require(ElementCount(call[i].shape) == 1, "each bound must be a single number");
    known = known && builder.IsConstant(call[i]);
  }
  if (known) {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    const float low = call.Has(1) ? static_cast<float>(call.Numbers(1)[0]) : -kInfinity;
    const float high = call.Has(2) ? static_cast<float>(call.Numbers(2)[0]) : kInfinity;
    if (low <= high) return {Activate(builder, call[0], {Kind::kClip, low, high})};
  }
  Value x = call[0];
  if (call.Has(1)) x = builder.Apply(Function::kMax, {x, Reshape(call[1], {})});
  if (call.Has(2)) x = builder.Apply(Function::kMin, {x, Reshape(call[2], {})});
  return {x};
}

Values Pow(const Call& call) {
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

Values Mod(const Call& call) {
  const Function function = call.Flag("fmod") ? Function::kTruncMod : Function::kFloorMod;
  return {call.builder.Apply(function, {call[0], call[1]})};
}

// With kFirst = 1, the operands change places.
template <Function kFunction, size_t kFirst = 0>
Values Compare(const Call& call) {
  const Value ones = Arithmetic(call.builder, kFunction, call[kFirst], call[1 - kFirst]);
  return {call.builder.Cast(ones, DataType::kBool)};
}

Values Where(const Call& call) {
  const Value condition = call.builder.Cast(call[0], call[1].type);
  return {call.builder.Apply(Function::kSelect, {condition, call[1], call[2]})};
}

// NumPy's matmul, in the ComputeType.
Value Product(Builder& builder, const Value& a, const Value& b, bool transpose_b) {
  Require(a.type == b.type && a.rank() > 0 && b.rank() > 0,
          "the factors must have one type, and may not be scalars");
  const DataType type = ComputeType(a.type);
  const ValueId left = builder.Plain(builder.Cast(Align(a, 2), type));
  const ValueId right = builder.Plain(builder.Cast(Align(b, 2), type));
  Graph& graph = builder.graph();
  const ValueId id = graph.Add(op::MatMul{transpose_b || b.rank() == 1}, {left, right});
  const Value product = builder.Wrap(id, IdentityOrder(graph.spec(id).shape.size()));
  Shape shape = product.shape;
  if (a.rank() == 1) shape.erase(shape.end() - 2);
  if (b.rank() == 1) shape.pop_back();
  return Reshape(product, shape);
}

Values MatMul(const Call& call) {
  return {call.builder.Cast(Product(call.builder, call[0], call[1], false), call[0].type)};
}

Values Gemm(const Call& call) {
  Builder& builder = call.builder;
  Require(call[1].rank() == 2, "B must be a matrix");
  Value a = call[0];
  if (call.Flag("transA") && a.rank() > 1) {
    AxisOrder swapped = IdentityOrder(a.shape.size());
    std::swap(swapped[a.rank() - 2], swapped.back());
    a = builder.Transpose(a, swapped);
  }
  const auto times = [&](const Value& x, float factor) {
    return factor == 1 ? x : builder.Apply(Function::kMul, {x, builder.Scalar(x.type, factor)});
  };
  Value y = times(Product(builder, a, call[1], call.Flag("transB")), call.Get("alpha", 1.0F));
  if (const float beta = call.Get("beta", 1.0F); call.Has(2) && beta != 0) {
    Require(BroadcastShape(y.shape, call[2].shape) == y.shape, "C is larger than the product");
    y = builder.Apply(Function::kAdd, {y, times(builder.Cast(call[2], y.type), beta)});
  }
  return {builder.Cast(y, a.type)};
}

}  // namespace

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

std::vector<Rule> MathRules() {
  using enum AttributeRule::Kind;
  const AttributeRule alpha = {"alpha", kNumber};
  const AttributeRule beta = {"beta", kNumber};
  return {
      {"Abs", "T", Elementwise<Function::kAbs>},
      {"Add", "TT", Elementwise<Function::kAdd>},
      {"Ceil", "T", Elementwise<Function::kCeil>},
      {"Clip", "Ttt", Clip},
      {"Div", "TT", Elementwise<Function::kDiv>},
      {"Elu", "T", Elu, {alpha}},
      {"Equal", "TT", Compare<Function::kEqual>},
      {"Erf", "T", Transcendental<Kind::kErf, Function::kErf>},
      {"Exp", "T", Transcendental<Kind::kExp, Function::kExp>},
      {"Floor", "T", Elementwise<Function::kFloor>},
      {"Gelu", "T", Gelu, {{"approximate", kText, {"none", "tanh"}}}},
      {"Gemm", "TTt", Gemm, {alpha, beta, {"transA"}, {"transB"}}},
      {"Greater", "TT", Compare<Function::kLess, 1>},
      {"GreaterOrEqual", "TT", Compare<Function::kLessOrEqual, 1>},
      {"HardSigmoid", "T", HardSigmoid, {alpha, beta}},
      {"HardSwish", "T", HardSwish},
      {"LeakyRelu", "T", LeakyRelu, {alpha}},
      {"Less", "TT", Compare<Function::kLess>},
      {"LessOrEqual", "TT", Compare<Function::kLessOrEqual>},
      {"Log", "T", Elementwise<Function::kLog>},
      {"MatMul", "TT", MatMul},
      {"Max", "T+", Extreme<Function::kMax>},
      {"Min", "T+", Extreme<Function::kMin>},
      {"Mish", "T", Mish},
      {"Mod", "TT", Mod, {{"fmod"}}},
      {"Mul", "TT", Elementwise<Function::kMul>},
      {"Neg", "T", Elementwise<Function::kNeg>},
      {"Pow", "TT", Pow},
      {"PRelu", "TT", PRelu},
      {"Relu", "T", Relu},
      {"Selu", "T", Selu, {alpha, {"gamma", kNumber}}},
      {"Sigmoid", "T", Transcendental<Kind::kSigmoid, Function::kSigmoid>},
      {"Softplus", "T", Elementwise<Function::kSoftplus>},
      {"Sqrt", "T", Elementwise<Function::kSqrt>},
      {"Sub", "TT", Elementwise<Function::kSub>},
      {"Tanh", "T", Transcendental<Kind::kTanh, Function::kTanh>},
      {"Where", "TTT", Where},
  };
}

}  // namespace cuboid::importer
