// GridSample, with which registration networks warp a volume.
#include "kernels/ops/resize/grid_sample.h"

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Values GridSample(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value x = Widened(builder, call[0]);
  Require(call[1].rank() == x.rank(), "the input and the grid differ in rank");
  const op::GridSample node = {static_cast<op::GridSample::Mode>(call.Choice("mode") % 3),
                               static_cast<op::GridSample::Outside>(call.Choice("padding_mode")),
                               call.Flag("align_corners")};
  const AxisOrder order = ChannelsLast(x.rank());
  const ValueId id = builder.graph().Add(
      node, {builder.Arranged(x, order), builder.Plain(builder.Cast(call[1], x.type))});
  return {builder.Cast(builder.Wrap(id, order), call[0].type)};
}

}  // namespace

template <>
Rules RulesIn<"grid_sample">() {
  using enum AttributeRule::Kind;
  return {{"GridSample",
           "TT",
           GridSample,
           {{"align_corners"},
            // In the order of the node's Mode, as opset 20 spells them and as opset 16 does.
            {"mode", kText, {"linear", "nearest", "cubic", "bilinear", "nearest", "bicubic"}},
            {"padding_mode", kText, {"zeros", "border", "reflection"}}}}};
}

}  // namespace cuboid::importer
