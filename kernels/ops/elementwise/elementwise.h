// Functions of one to three tensors, element by element, with broadcasting.
#pragma once

#include <vector>

#include "kernels/base/tensor.h"
#include "kernels/ops/description.h"

namespace cuboid {

// Integers wrap around, and their quotient or remainder by zero is zero. NaN passes on.
enum class Function {
  // Of one floating-point operand.
  kAcos,
  kAcosh,
  kAsin,
  kAsinh,
  kAtan,
  kAtanh,
  kCeil,
  kCos,
  kCosh,
  kErf,
  kErfc,
  kExp,
  kExpm1,
  kFloor,
  kLog,
  kLog1p,
  kRound,  // Halves go to the even neighbour.
  kSigmoid,
  kSin,
  kSinh,
  kSoftplus,
  kSqrt,
  kTan,
  kTanh,
  // Of one operand.
  kAbs,
  kNeg,
  kSign,
  // Of two.
  kAdd,
  kDiv,
  kEqual,     // Comparisons give 1 or 0, in the operands' type, and 0 for NaN.
  kFloorMod,  // With the divisor's sign.
  kLess,
  kLessOrEqual,
  kMax,
  kMin,
  kMul,
  kPow,
  kPRelu,
  kSub,
  kTruncMod,  // With the dividend's sign.
  // Of three: the second where the first is not zero, else the third.
  kSelect,
  // Of two integers.
  kBitAnd,
  kBitOr,
  kBitXor,
};

// NumPy's rule. Throws INVALID_ARGUMENT if the shapes do not fit.
Shape BroadcastShape(const Shape& a, const Shape& b);

namespace op {

// The inputs have one rank and one type, which is a ComputeType.
struct Elementwise {
  static constexpr std::string_view kKind = "Elementwise";
  Function function = Function::kAdd;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
