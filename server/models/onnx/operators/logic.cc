// Comparisons, logic, and the choice between two tensors.
#include <limits>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Value Test(Builder& builder, Function function, const Value& a, const Value& b) {
  Require(a.type == b.type, "the types ", a.type, " and ", b.type, " differ");
  return builder.Cast(Arithmetic(builder, function, a, b), DataType::kBool);
}

// Truth values are computed in FP32, the narrowest type that has arithmetic.
Value Logic(Builder& builder, Function function, const Value& a, const Value& b) {
  Require(a.type == DataType::kBool && b.type == a.type, "only BOOL is supported");
  return Test(builder, function, builder.Cast(a, DataType::kFp32),
              builder.Cast(b, DataType::kFp32));
}

Value Negated(Builder& builder, const Value& x) {
  return Logic(builder, Function::kEqual, x, builder.Scalar(DataType::kBool, 0));
}

// With kFirst = 1, the operands change places.
template <Function kFunction, size_t kFirst = 0>
Values Compare(const BoundNode& call) {
  return {Test(call.builder, kFunction, call[kFirst], call[1 - kFirst])};
}

template <Function kFunction>
Values Connect(const BoundNode& call) {
  return {Logic(call.builder, kFunction, call[0], call[1])};
}

template <Function kFunction>
Values Bitwise(const BoundNode& call) {
  Require(!IsFloat(call[0].type), "only integers are supported");
  return {call.builder.Apply(kFunction, {call[0], call[1]})};
}

Values BitwiseNot(const BoundNode& call) {
  const Value ones = call.builder.Cast(call.builder.Scalar(DataType::kInt64, -1), call[0].type);
  Require(!IsFloat(call[0].type), "only integers are supported");
  return {call.builder.Apply(Function::kBitXor, {call[0], ones})};
}

Values Not(const BoundNode& call) { return {Negated(call.builder, call[0])}; }

Values IsNaN(const BoundNode& call) {
  return {Negated(call.builder, Test(call.builder, Function::kEqual, call[0], call[0]))};
}

Values IsInf(const BoundNode& call) {
  Require(IsFloat(call[0].type), "only floating-point types are supported");
  using Limits = std::numeric_limits<double>;
  // Nothing equals NaN.
  const auto is = [&](std::string_view flag, double infinity) {
    const double wanted = call.Flag(flag, true) ? infinity : Limits::quiet_NaN();
    return Test(call.builder, Function::kEqual, call[0], call.builder.Scalar(call[0].type, wanted));
  };
  return {Logic(call.builder, Function::kAdd, is("detect_negative", -Limits::infinity()),
                is("detect_positive", Limits::infinity()))};
}

Values Where(const BoundNode& call) { return {Select(call.builder, call[0], call[1], call[2])}; }

}  // namespace

Value Select(Builder& builder, const Value& condition, const Value& chosen, const Value& other) {
  return builder.Apply(Function::kSelect, {builder.Cast(condition, chosen.type), chosen, other});
}

template <>
Rules RulesIn<"logic">() {
  return {
      {"And", "TT", Connect<Function::kMul>},
      {"BitwiseAnd", "TT", Bitwise<Function::kBitAnd>},
      {"BitwiseNot", "T", BitwiseNot},
      {"BitwiseOr", "TT", Bitwise<Function::kBitOr>},
      {"BitwiseXor", "TT", Bitwise<Function::kBitXor>},
      {"Equal", "TT", Compare<Function::kEqual>},
      {"Greater", "TT", Compare<Function::kLess, 1>},
      {"GreaterOrEqual", "TT", Compare<Function::kLessOrEqual, 1>},
      {"IsInf", "T", IsInf, {{"detect_negative"}, {"detect_positive"}}},
      {"IsNaN", "T", IsNaN},
      {"Less", "TT", Compare<Function::kLess>},
      {"LessOrEqual", "TT", Compare<Function::kLessOrEqual>},
      {"Not", "T", Not},
      {"Or", "TT", Connect<Function::kAdd>},
      {"Where", "TTT", Where},
      {"Xor", "TT", Connect<Function::kSub>},
  };
}

}  // namespace cuboid::importer
