// Functions of one to three tensors, element by element, with broadcasting.
#pragma once

#include <vector>

#include "kernels/base/tensor.h"
#include "kernels/ops/operator.h"

namespace cuboid {

// Integers wrap around, and their quotient or remainder by zero is zero. NaN passes on.
enum class Function {
  // Of one floating-point operand.
  kCeil,
  kErf,
  kExp,
  kFloor,
  kLog,
  kSigmoid,
  kSoftplus,
  kSqrt,
  kTanh,
  // Of one operand.
  kAbs,
  kNeg,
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
};

// NumPy's rule. Throws INVALID_ARGUMENT if the shapes do not fit.
Shape BroadcastShape(const Shape& a, const Shape& b);

// The inputs have one rank and one type, which is a ComputeType.
OperatorPtr PlanElementwise(Function function, const std::vector<TensorSpec>& inputs);

}  // namespace cuboid
