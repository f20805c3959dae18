// Attention, as two matrix products around a softmax. Its masks become one bias, so that compiling
// finds the pattern and makes it one node.
#include <cmath>
#include <limits>
#include <optional>

#include "kernels/ops/normalize/softmax.h"
#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

enum Input : size_t { kQuery, kKey, kValue, kMask, kPastKey, kPastValue, kKeyCounts };

// As [batch, heads, sequence, features].
Value ByHead(const BoundNode& call, Input input, std::string_view heads_attribute) {
  const Value& x = call[input];
  Require(x.rank() == call[kQuery].rank() && (x.rank() == 3 || x.rank() == 4) && IsFloat(x.type),
          "Q, K and V must be floating-point, and all of rank 3 or all of rank 4");
  const auto heads = call.Get<int64_t>(heads_attribute, x.rank() == 4 ? x.shape[1] : 0);
  Require(heads > 0 && (x.rank() == 3 || heads == x.shape[1]), "'", heads_attribute,
          "' must be the number of heads");
  if (x.rank() == 4) return x;
  return call.builder.Transpose(Reshape(x, {x.shape[0], x.shape[1], heads, x.shape[2] / heads}),
                                {0, 2, 1, 3});
}

Value WithPast(const BoundNode& call, Input input, Input past) {
  const Value x = ByHead(call, input, "kv_num_heads");
  return call.Has(past) ? Concatenate(call.builder, {call[past], x}, 2) : x;
}

// Multiplies each head of `a` by the head of `b` that its group shares.
Value GroupedProduct(Builder& builder, const Value& a, const Value& b, bool transpose_b) {
  const Shape& shape = a.shape;
  Require(shape[1] % b.shape[1] == 0, "the heads of K and V must divide those of Q");
  const Value grouped =
      Reshape(a, {shape[0], b.shape[1], shape[1] / b.shape[1] * shape[2], shape[3]});
  const Value product = Product(builder, grouped, builder.Cast(b, a.type), transpose_b);
  return Reshape(product, {shape[0], shape[1], shape[2], product.shape[3]});
}

// What the masks add to scores of this shape, if there are any: -inf where a key is hidden.
std::optional<Value> Bias(const BoundNode& call, DataType type, const Shape& shape) {
  Builder& builder = call.builder;
  std::optional<Value> bias;
  const auto allow = [&](const Value& allowed) {
    bias = Select(builder, allowed, bias ? *bias : builder.Scalar(type, 0),
                  builder.Scalar(type, kNever));
  };
  if (call.Has(kMask)) {
    const bool is_bool = call[kMask].type == DataType::kBool;
    const Value mask = Align(is_bool ? call[kMask] : builder.Cast(call[kMask], type), 4);
    Require(mask.rank() == 4 && mask.shape[3] <= shape[3] &&
                BroadcastShape(WithLength({type, mask.shape}, 3, 1).shape, shape) == shape,
            "the mask is larger than the scores");
    std::vector<AxisMap> maps = IdentityMaps(mask.shape);
    maps[3] = PadMap(mask.shape[3], 0, shape[3] - mask.shape[3], PadMode::kConstant);
    const ConstantPtr fill =
        builder.Read(builder.Scalar(mask.type, is_bool ? 0 : kNever), mask.type);
    const Value padded = builder.Remap(mask, maps, fill->values<std::byte>());
    if (is_bool) {
      allow(padded);
    } else {
      bias = padded;
    }
  }

  const auto plus = [&](const Value& x, int64_t amount) {
    return builder.Apply(Function::kAdd, {x, builder.Integers({amount})});
  };
  const Value keys = Positions(builder, shape[3]);
  Value offset = builder.Integers({call.Has(kPastKey) ? call[kPastKey].shape[2] : 0});
  if (call.Has(kKeyCounts)) {
    const Value counts = Reshape(call[kKeyCounts], {shape[0], 1, 1, 1});
    allow(builder.Apply(Function::kLess, {keys, counts}));
    offset = plus(counts, -shape[2]);
  }
  const Value queries = builder.Apply(Function::kAdd, {Positions(builder, shape[2], 2, 4), offset});
  const int64_t left = call.Get<int64_t>("left_window_size", -1);
  const int64_t right = call.Flag("is_causal") ? 0 : call.Get<int64_t>("right_window_size", -1);
  if (left >= 0) allow(builder.Apply(Function::kLessOrEqual, {plus(queries, -left), keys}));
  if (right >= 0) allow(builder.Apply(Function::kLessOrEqual, {plus(keys, -right), queries}));
  return bias;
}

// A query that may see no key gives zeros, not NaN. `rows` has a row for each query.
Value ZeroWhereBlind(Builder& builder, const std::optional<Value>& bias, const Value& rows) {
  if (!bias) return rows;
  const Value blind = builder.Apply(
      Function::kEqual,
      {ReduceAxes(builder, *bias, {3}, Reduction::kMax), builder.Scalar(bias->type, kNever)});
  return Select(builder, blind, builder.Scalar(rows.type, 0), rows);
}

Values Attention(const BoundNode& call) {
  Builder& builder = call.builder;
  Require(call.node.outputs.size() <= 4, "it has at most four outputs");
  Require(
      call.Has(kPastKey) == call.Has(kPastValue) && !(call.Has(kPastKey) && call.Has(kKeyCounts)),
      "'past_key' goes with 'past_value', and not with 'nonpad_kv_seqlen'");
  const Value query = Widened(builder, ByHead(call, kQuery, "q_num_heads"));
  const Value key = WithPast(call, kKey, kPastKey);
  const Value value = WithPast(call, kValue, kPastValue);
  const auto with = [&](Function function, const Value& x, double number) {
    return builder.Apply(function, {x, builder.Scalar(x.type, number)});
  };
  const double scale = call.node.attributes.contains("scale") ? call.Get<float>("scale")
                                                              : 1 / std::sqrt(query.shape[3]);
  const Value raw = GroupedProduct(builder, with(Function::kMul, query, scale), key, true);
  Value capped = raw;
  if (const auto cap = call.Get<float>("softcap"); cap != 0) {
    capped =
        with(Function::kMul, builder.Apply(Function::kTanh, {with(Function::kDiv, raw, cap)}), cap);
  }
  const std::optional<Value> bias = Bias(call, raw.type, raw.shape);
  const Value masked = bias ? builder.Apply(Function::kAdd, {capped, *bias}) : capped;
  // The narrower precisions that may be asked for are met by FP32.
  const bool exact = call.Get<int64_t>("softmax_precision") == 11;
  const Value weights = builder.Cast(
      builder.AlongAxis(builder.Cast(masked, exact ? DataType::kFp64 : raw.type), op::Softmax{3}),
      raw.type);
  Value y = ZeroWhereBlind(builder, bias, GroupedProduct(builder, weights, value, false));
  if (call[kQuery].rank() == 3) {
    y = Reshape(builder.Transpose(y, {0, 2, 1, 3}),
                {y.shape[0], y.shape[2], y.shape[1] * y.shape[3]});
  }
  const Values stages = {raw, capped, masked, ZeroWhereBlind(builder, bias, weights)};
  const Value& stage = stages[call.Choice("qk_matmul_output_mode")];
  const DataType type = call[kQuery].type;
  Values results = {builder.Cast(y, type), key, value, builder.Cast(stage, type)};
  results.resize(call.node.outputs.size());
  return results;
}

}  // namespace

template <>
Rules RulesIn<"attention">() {
  using enum AttributeRule::Kind;
  return {{.op = "Attention",
           .inputs = "TTTtttt",
           .lower = Attention,
           .attributes = {{"is_causal"},
                          {"kv_num_heads"},
                          {"left_window_size"},
                          {"q_num_heads"},
                          {"qk_matmul_output_mode", kInteger, {"0", "1", "2", "3"}},
                          {"right_window_size"},
                          {"scale", kNumber},
                          {"softcap", kNumber},
                          {"softmax_precision", kInteger, {"1", "10", "11", "16"}}},
           .many_outputs = true}};
}

}  // namespace cuboid::importer
