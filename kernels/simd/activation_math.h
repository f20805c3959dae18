// The activations on vectors. Their errors are a few units in the last place of the result, except
// that erf and Gelu are within 2e-7 absolutely.
#pragma once

#include "kernels/simd/activation.h"
#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

// Comparisons, unlike Min and Max, pass NaN on with every instruction set.
HWY_INLINE Vector AtLeast(Vector x, float low) {
  return hn::IfThenElse(hn::Lt(x, Splat(low)), Splat(low), x);
}
HWY_INLINE Vector AtMost(Vector x, float high) {
  return hn::IfThenElse(hn::Gt(x, Splat(high)), Splat(high), x);
}

// Highest power first.
template <typename... Coefficients>
HWY_INLINE Vector Polynomial(Vector x, float leading, Coefficients... rest) {
  Vector sum = Splat(leading);
  ((sum = hn::MulAdd(sum, x, Splat(rest))), ...);
  return sum;
}

// exp(x) = power * (1 + fraction), for |x| < 87.
struct SplitExp {
  Vector power;
  Vector fraction;
};

HWY_INLINE SplitExp SplitExponential(Vector x) {
  // Adding this leaves round(x / ln 2), with the exponent's bias, in the lowest bits.
  constexpr float kShifter = 12582912.0F + 127.0F;
  const Vector shifted = hn::MulAdd(x, Splat(1.44269504F), Splat(kShifter));
  const Vector n = shifted - Splat(kShifter);
  const Vector r = hn::MulAdd(n, Splat(2.12194440e-4F), hn::NegMulAdd(n, Splat(0.693359375F), x));
  const Vector series = Polynomial(r, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F);
  const hn::RebindToUnsigned<Floats> bits;
  return {hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(bits, shifted))),
          hn::MulAdd(series * r, r, r)};
}

// For |x| < 87.
HWY_INLINE Vector ExpMinusOne(Vector x) {
  const SplitExp e = SplitExponential(x);
  return hn::MulAdd(e.power, e.fraction, e.power - Splat(1));
}

HWY_INLINE Vector Exponential(Vector x) {
  // Squaring reaches the subnormals and infinity.
  const SplitExp e = SplitExponential(AtMost(AtLeast(x, -120), 120) * Splat(0.5F));
  const Vector root = hn::MulAdd(e.power, e.fraction, e.power);
  return root * root;
}

HWY_INLINE Vector Logistic(Vector x) { return Splat(1) / (Splat(1) + Exponential(hn::Neg(x))); }

HWY_INLINE Vector ErrorFunction(Vector x) {
  const Vector square = x * x;
  const Vector near_zero = x * Polynomial(square, -8.5483e-4F, 5.2239776e-3F, -2.6866171e-2F,
                                          0.11283792F, -0.37612639F, 1.1283792F);
  // Abramowitz and Stegun, 7.1.26.
  const Vector t = Splat(1) / hn::MulAdd(hn::Abs(x), Splat(0.3275911F), Splat(1));
  const Vector tail =
      t * Polynomial(t, 1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F);
  const Vector far = hn::NegMulAdd(tail, Exponential(hn::Neg(square)), Splat(1));
  return hn::IfThenElse(hn::Lt(square, Splat(0.25F)), near_zero, hn::CopySign(far, x));
}

// Gelu(x) is max(x, 0) - |x| * Q(|x|), where Q is the normal distribution's tail. The eighth root
// of Q is smooth enough for a short polynomial. Several vectors at once hide its latency.
template <int kCount>
HWY_INLINE void Gelu(Vector (&x)[kCount]) {
  constexpr size_t kTerms = 9;
  constexpr float kRoot[kTerms] = {-2.90974896e-07F, 7.40520863e-06F, -5.9799986e-05F,
                                   3.28164715e-05F,  0.00150706375F,  -0.000674753916F,
                                   -0.0319265239F,   -0.091457814F,   0.917004049F};
  Vector size[kCount];
  Vector tail[kCount];
  CUBOID_UNROLL for (int i = 0; i < kCount; ++i) {
    size[i] = hn::Min(hn::Abs(x[i]), Splat(7));
    tail[i] = Splat(kRoot[0]);
  }
  CUBOID_UNROLL for (size_t k = 1; k < kTerms; ++k) {
    CUBOID_UNROLL for (int i = 0; i < kCount; ++i) {
      tail[i] = hn::MulAdd(tail[i], size[i], Splat(kRoot[k]));
    }
  }
  CUBOID_UNROLL for (int squaring = 0; squaring < 3; ++squaring) {
    CUBOID_UNROLL for (int i = 0; i < kCount; ++i) tail[i] *= tail[i];
  }
  CUBOID_UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = hn::NegMulAdd(size[i], tail[i], hn::IfThenZeroElse(hn::Lt(x[i], Zeros()), x[i]));
  }
}

// `slope` is for the two leaky kinds.
template <Activation::Kind kKind>
HWY_INLINE Vector Activate(Vector x, Vector slope, float alpha, float beta) {
  using Kind = Activation::Kind;
  if constexpr (kKind == Kind::kRelu) {
    return hn::IfThenZeroElse(hn::Lt(x, Zeros()), x);
  } else if constexpr (kKind == Kind::kLeakyRelu || kKind == Kind::kPRelu) {
    return hn::IfThenElse(hn::Lt(x, Zeros()), x * slope, x);
  } else if constexpr (kKind == Kind::kClip) {
    return AtMost(AtLeast(x, alpha), beta);
  } else if constexpr (kKind == Kind::kElu) {
    // Positive and NaN lanes are discarded, so they may overflow or be lost.
    return hn::IfThenElse(hn::Lt(x, Zeros()), Splat(alpha) * ExpMinusOne(hn::Max(x, Splat(-30))),
                          x);
  } else if constexpr (kKind == Kind::kSigmoid) {
    return Logistic(x);
  } else if constexpr (kKind == Kind::kTanh) {
    const Vector e = ExpMinusOne(AtMost(AtLeast(x + x, -30), 30));
    return e / (e + Splat(2));
  } else if constexpr (kKind == Kind::kGelu) {
    Vector one[] = {x};
    Gelu(one);
    return one[0];
  } else if constexpr (kKind == Kind::kGeluTanh) {
    return x * Logistic(x * Polynomial(x * x, 0.07135481627F, 1.5957691216F));
  } else if constexpr (kKind == Kind::kErf) {
    return ErrorFunction(x);
  } else if constexpr (kKind == Kind::kExp) {
    return Exponential(x);
  } else {
    return x;
  }
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
