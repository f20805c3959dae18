// Operators that read or write a tensor at places that another tensor lists.
#include "kernels/ops/index/addressed.h"
#include "kernels/ops/index/gather.h"
#include "kernels/ops/reduce/arg_top.h"
#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

ValueId Indices(Builder& builder, const Value& indices) {
  Require(!IsFloat(indices.type), "the indices must be integers");
  return builder.Plain(builder.Cast(indices, DataType::kInt64));
}

Value AddPlain(Builder& builder, const Description& node, const std::vector<ValueId>& inputs) {
  const ValueId id = builder.graph().Add(node, inputs);
  return builder.Wrap(id, IdentityOrder(builder.graph().spec(id).shape.size()));
}

int AxisAttribute(const BoundNode& call) {
  return AxisOf(call.Get<int64_t>("axis"), call[0].rank());
}

Values Gather(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value& x = call[0];
  const int axis = AxisAttribute(call);
  if (call[1].rank() == 0 && builder.IsConstant(call[1])) {
    const int64_t length = x.shape[axis];
    const int64_t index = call.Integers(1)[0];
    Require(index >= -length && index < length, "the index ", index,
            " is outside an axis of length ", length);
    return {WithoutAxes(Part(builder, x, axis, index < 0 ? index + length : index, 1), {axis})};
  }
  return {AddPlain(builder, op::Gather{axis}, {builder.Plain(x), Indices(builder, call[1])})};
}

op::Addressing ByElement(const BoundNode& call) { return {AxisAttribute(call)}; }

op::Addressing ByRow(const BoundNode& call) {
  const auto batch_axes = call.Get<int64_t>("batch_dims");
  Require(batch_axes >= 0 && batch_axes < call[0].rank(), "'batch_dims' must be below the rank");
  return {.batch_axes = static_cast<int>(batch_axes)};
}

Value GatherAt(Builder& builder, const op::Addressing& addressing, const Value& x,
               const Value& indices) {
  return AddPlain(builder, op::GatherAt{addressing}, {builder.Plain(x), Indices(builder, indices)});
}

template <auto kAddressing>
Values GatherAt(const BoundNode& call) {
  return {GatherAt(call.builder, kAddressing(call), call[0], call[1])};
}

template <auto kAddressing>
Values ScatterAt(const BoundNode& call) {
  Builder& builder = call.builder;
  const auto update = static_cast<op::ScatterAt::Update>(call.Choice("reduction"));
  const auto values = [&](size_t i) {
    return builder.Plain(update == op::ScatterAt::Update::kReplace ? call[i]
                                                                   : Widened(builder, call[i]));
  };
  const Value result = AddPlain(builder, op::ScatterAt{kAddressing(call), update},
                                {values(0), Indices(builder, call[1]), values(2)});
  return {builder.Cast(result, call[0].type)};
}

Values TopK(const BoundNode& call) {
  Builder& builder = call.builder;
  Require(call[1].shape == Shape{1} && call.node.outputs.size() <= 2,
          "it takes one count, and has two outputs");
  const int axis = AxisOf(call.Get<int64_t>("axis", -1), call[0].rank());
  const Value indices =
      AddPlain(builder, op::ArgTop{axis, call.Integers(1)[0], call.Flag("largest", true)},
               {builder.Plain(Widened(builder, call[0]))});
  Values results = {GatherAt(builder, {axis}, call[0], indices), indices};
  results.resize(call.node.outputs.size());
  return results;
}

}  // namespace

template <>
Rules RulesIn<"gather_scatter">() {
  const AttributeRule axis = {"axis"};
  // In the order of op::ScatterAt::Update.
  const AttributeRule reduction = {
      "reduction", AttributeRule::Kind::kText, {"none", "add", "mul", "max", "min"}};
  return {
      {"Gather", "TT", Gather, {axis}},
      {"GatherElements", "TT", GatherAt<ByElement>, {axis}},
      {"GatherND", "TT", GatherAt<ByRow>, {{"batch_dims"}}},
      {"ScatterElements", "TTT", ScatterAt<ByElement>, {axis, reduction}},
      {"ScatterND", "TTT", ScatterAt<ByRow>, {reduction}},
      // Sorting also satisfies a node that does not ask for it.
      {.op = "TopK",
       .inputs = "TS",
       .lower = TopK,
       .attributes = {axis, {"largest"}, {"sorted"}},
       .many_outputs = true},
  };
}

}  // namespace cuboid::importer
