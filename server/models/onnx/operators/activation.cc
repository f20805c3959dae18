// Activations. In FP32 most are pointwise nodes, which the compiler merges into the node before.
#include <limits>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

using Kind = Activation::Kind;

bool ComputesInFp32(const Value& x) { return ComputeType(x.type) == DataType::kFp32; }

Value Activate(Builder& builder, const Value& x, const Activation& activation) {
  Require(ComputesInFp32(x), "only FP32, FP16 and BF16 are supported");
  const Value wide = builder.Cast(x, DataType::kFp32);
  return builder.Cast(wide.With(builder.graph().AddPointwise(wide.id, {.activation = activation})),
                      x.type);
}

template <Kind kKind, Function kFunction>
Values Transcendental(const BoundNode& call) {
  if (ComputesInFp32(call[0])) return {Activate(call.builder, call[0], {kKind})};
  return {call.builder.Apply(kFunction, {call[0]})};
}

Values Relu(const BoundNode& call) {
  const Value& x = call[0];
  if (ComputesInFp32(x)) return {Activate(call.builder, x, {Kind::kRelu})};
  return {call.builder.Apply(Function::kMax, {x, call.builder.Scalar(x.type, 0)})};
}

Values LeakyRelu(const BoundNode& call) {
  const Value& x = call[0];
  const float slope = call.Get("alpha", 0.01F);
  if (x.type != DataType::kFp64) return {Activate(call.builder, x, {Kind::kLeakyRelu, slope})};
  return {call.builder.Apply(Function::kPRelu, {x, call.builder.Scalar(x.type, slope)})};
}

Values PRelu(const BoundNode& call) {
  Require(BroadcastShape(call[0].shape, call[1].shape) == call[0].shape,
          "the slope is larger than the input");
  if (call[0].type == DataType::kFp32 && call[1].type == DataType::kFp32 &&
      call.builder.IsConstant(call[1]) && ElementCount(call[1].shape) == 1) {
    const auto slope = static_cast<float>(call.Numbers(1)[0]);
    return {Activate(call.builder, call[0], {Kind::kLeakyRelu, slope})};
  }
  return {Arithmetic(call.builder, Function::kPRelu, call[0], call[1])};
}

Values Elu(const BoundNode& call) {
  return {Activate(call.builder, call[0], {Kind::kElu, call.Get("alpha", 1.0F)})};
}

Values Selu(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value elu =
      Activate(builder, Widened(builder, call[0]), {Kind::kElu, call.Get("alpha", 1.67326319F)});
  const Value gamma = builder.Scalar(elu.type, call.Get("gamma", 1.05070102F));
  return {builder.Cast(Arithmetic(builder, Function::kMul, elu, gamma), call[0].type)};
}

Values Mish(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value gate = Activate(builder, builder.Apply(Function::kSoftplus, {x}), {Kind::kTanh});
  return {builder.Cast(builder.Apply(Function::kMul, {x, gate}), call[0].type)};
}

Values Gelu(const BoundNode& call) {
  const Kind kind = call.Choice("approximate") == 0 ? Kind::kGelu : Kind::kGeluTanh;
  return {Activate(call.builder, call[0], {kind})};
}

Value HardSigmoid(Builder& builder, const Value& x, double alpha, double beta) {
  const Value scaled = Arithmetic(builder, Function::kMul, x, builder.Scalar(x.type, alpha));
  return Activate(builder,
                  Arithmetic(builder, Function::kAdd, scaled, builder.Scalar(x.type, beta)),
                  {Kind::kClip, 0, 1});
}

Values HardSigmoid(const BoundNode& call) {
  return {HardSigmoid(call.builder, call[0], call.Get("alpha", 0.2F), call.Get("beta", 0.5F))};
}

Values HardSwish(const BoundNode& call) {
  const Value gate = HardSigmoid(call.builder, call[0], 1.0 / 6, 0.5);
  return {call.builder.Apply(Function::kMul, {call[0], gate})};
}

Values Clip(const BoundNode& call) {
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

Values Celu(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value alpha = builder.Scalar(x.type, call.Get("alpha", 1.0F));
  const Value curve = builder.Apply(Function::kExpm1, {builder.Apply(Function::kDiv, {x, alpha})});
  const Value negative = builder.Apply(Function::kLess, {x, builder.Scalar(x.type, 0)});
  return {builder.Cast(Select(builder, negative, builder.Apply(Function::kMul, {curve, alpha}), x),
                       call[0].type)};
}

Values Softplus(const BoundNode& call) {
  return {call.builder.Apply(Function::kSoftplus, {call[0]})};
}

Values Softsign(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value divisor = builder.Apply(
      Function::kAdd, {builder.Apply(Function::kAbs, {x}), builder.Scalar(x.type, 1)});
  return {builder.Cast(builder.Apply(Function::kDiv, {x, divisor}), call[0].type)};
}

Values Swish(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value scaled =
      Arithmetic(builder, Function::kMul, x, builder.Scalar(x.type, call.Get("alpha", 1.0F)));
  const Value gate = Activate(builder, scaled, {Kind::kSigmoid});
  return {builder.Cast(builder.Apply(Function::kMul, {x, gate}), call[0].type)};
}

Values ThresholdedRelu(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  const Value above =
      builder.Apply(Function::kLess, {builder.Scalar(x.type, call.Get("alpha", 1.0F)), x});
  return {Select(builder, above, call[0], builder.Scalar(call[0].type, 0))};
}

}  // namespace

template <>
Rules RulesIn<"activation">() {
  using enum AttributeRule::Kind;
  const AttributeRule alpha = {"alpha", kNumber};
  return {
      {"Celu", "T", Celu, {alpha}},
      {"Clip", "Ttt", Clip},
      {"Elu", "T", Elu, {alpha}},
      {"Erf", "T", Transcendental<Kind::kErf, Function::kErf>},
      {"Exp", "T", Transcendental<Kind::kExp, Function::kExp>},
      {"Gelu", "T", Gelu, {{"approximate", kText, {"none", "tanh"}}}},
      {"HardSigmoid", "T", HardSigmoid, {alpha, {"beta", kNumber}}},
      {"HardSwish", "T", HardSwish},
      {"LeakyRelu", "T", LeakyRelu, {alpha}},
      {"Mish", "T", Mish},
      {"PRelu", "TT", PRelu},
      {"Relu", "T", Relu},
      {"Selu", "T", Selu, {alpha, {"gamma", kNumber}}},
      {"Sigmoid", "T", Transcendental<Kind::kSigmoid, Function::kSigmoid>},
      {"Softplus", "T", Softplus},
      {"Softsign", "T", Softsign},
      {"Swish", "T", Swish, {alpha}},
      {"Tanh", "T", Transcendental<Kind::kTanh, Function::kTanh>},
      {"ThresholdedRelu", "T", ThresholdedRelu, {alpha}},
  };
}

}  // namespace cuboid::importer
