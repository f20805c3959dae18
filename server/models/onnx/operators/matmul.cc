// Matrix products.
#include <utility>

#include "kernels/ops/matmul/matmul.h"
#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Values MatMul(const BoundNode& call) {
  return {call.builder.Cast(Product(call.builder, call[0], call[1], false), call[0].type)};
}

Values Gemm(const BoundNode& call) {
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

template <>
Rules RulesIn<"matmul">() {
  using enum AttributeRule::Kind;
  return {
      {"Gemm", "TTt", Gemm, {{"alpha", kNumber}, {"beta", kNumber}, {"transA"}, {"transB"}}},
      {"MatMul", "TT", MatMul},
  };
}

}  // namespace cuboid::importer
