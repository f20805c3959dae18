// DepthToSpace and SpaceToDepth, which trade an image's channels for blocks of pixels.
#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

int64_t BlockSize(const BoundNode& call) {
  const auto block = call.Get<int64_t>("blocksize");
  Require(call[0].rank() == 4, "the input must have rank 4");
  Require(block > 0, "'blocksize' must be positive");
  return block;
}

// From the channels' three factors, H and W, to [N, C, H, block, W, block].
AxisOrder Spreading(const BoundNode& call) {
  return call.Choice("mode") == 0 ? AxisOrder{0, 3, 4, 1, 5, 2} : AxisOrder{0, 1, 4, 2, 5, 3};
}

Values DepthToSpace(const BoundNode& call) {
  const int64_t block = BlockSize(call);
  const Shape& x = call[0].shape;
  const Shape spread = {x[0], x[1] / block / block, x[2], block, x[3], block};
  const AxisOrder order = Spreading(call);
  const Value factors = Reshape(call[0], Permute(spread, InverseOrder(order)));
  return {Reshape(call.builder.Transpose(factors, order),
                  {x[0], spread[1], CheckedMul(x[2], block), CheckedMul(x[3], block)})};
}

Values SpaceToDepth(const BoundNode& call) {
  const int64_t block = BlockSize(call);
  const Shape& x = call[0].shape;
  const Value spread = Reshape(call[0], {x[0], x[1], x[2] / block, block, x[3] / block, block});
  return {Reshape(call.builder.Transpose(spread, InverseOrder(Spreading(call))),
                  {x[0], CheckedMul(CheckedMul(x[1], block), block), x[2] / block, x[3] / block})};
}

}  // namespace

template <>
Rules RulesIn<"depth_space">() {
  const std::vector<AttributeRule> attributes = {
      {.name = "blocksize", .required = true},
      {"mode", AttributeRule::Kind::kText, {"DCR", "CRD"}}};
  return {{"DepthToSpace", "T", DepthToSpace, attributes},
          {"SpaceToDepth", "T", SpaceToDepth, attributes}};
}

}  // namespace cuboid::importer
