// The operators that only move data.

#include <utility>

#include "kernels/graph/rearrangement_plan.h"
#include "server/models/builtin/operators.h"

namespace cuboid::builtin {
namespace {

PlanPtr Move(const Call& call, Rearrangement rearrangement) {
  return PlanRearrangement(call.machine, std::move(rearrangement), call.request.options);
}

Shape ReadBlockShape(const ParameterReader& parameters) {
  std::optional<Shape> blocks = parameters.Integers("block_shape");
  if (!blocks) parameters.Refuse("block_shape", "given, such as 2,2,2");
  return *std::move(blocks);
}

}  // namespace

PlanPtr Transpose(const Call& call) {
  return Move(call, Transposition(call.Input(), call.Read({"perm"}).Integers("perm")));
}

PlanPtr SpaceToBatch(const Call& call) {
  const ParameterReader parameters = call.Read({"block_shape", "paddings", "pad_value"});
  return Move(call, cuboid::SpaceToBatch(call.Input(), ReadBlockShape(parameters),
                                         parameters.Integers("paddings").value_or(Shape{}),
                                         parameters.ExactNumber("pad_value").value_or(Scalar{})));
}

PlanPtr BatchToSpace(const Call& call) {
  const ParameterReader parameters = call.Read({"block_shape", "crops"});
  return Move(call, cuboid::BatchToSpace(call.Input(), ReadBlockShape(parameters),
                                         parameters.Integers("crops").value_or(Shape{})));
}

PlanPtr ConvertLayout(const Call& call) {
  const ParameterReader parameters = call.Read({"from", "to", "vector_width"});
  const Format from = ReadFormat(parameters, "from");
  const Format to = ReadFormat(parameters, "to");
  const int64_t vector_width = parameters.Integer("vector_width").value_or(4);
  if (vector_width < 1) parameters.Refuse("vector_width", "positive");
  return Move(call, LayoutConversion(call.Input(), from, to, vector_width));
}

}  // namespace cuboid::builtin
