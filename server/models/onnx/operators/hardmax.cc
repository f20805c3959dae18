// Hardmax: 1 for the first largest element along an axis, and 0 for the others.
#include <span>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Values Hardmax(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value& x = call[0];
  // Before opset 13 it spans all the axes from the given one on.
  const bool spans = call.opset < 13;
  const int axis = AxisOf(call.Get<int64_t>("axis", spans ? 1 : -1), x.rank());
  Shape shape = x.shape;
  if (spans) {
    shape.resize(axis);
    shape.push_back(ElementCount(std::span(x.shape).subspan(axis)));
  }
  const Value best = builder.AlongAxis(Widened(builder, Reshape(x, shape)), op::ArgMax{axis});
  const Value places = Positions(builder, shape[axis], axis, best.rank());
  return {Reshape(builder.Cast(builder.Apply(Function::kEqual, {best, places}), x.type), x.shape)};
}

}  // namespace

template <>
Rules RulesIn<"hardmax">() {
  return {{"Hardmax", "T", Hardmax, {{"axis"}}}};
}

}  // namespace cuboid::importer
