// The pointwise functions that a kernel can apply to its results before it stores them.
#pragma once

namespace cuboid {

// All of them pass NaN on.
struct Activation {
  enum class Kind {
    kNone,
    kRelu,
    kLeakyRelu,  // Slope `alpha` below zero.
    kPRelu,      // A slope for each channel, given apart.
    kClip,       // To [alpha, beta].
    kElu,        // alpha * (exp(x) - 1) below zero.
    kSigmoid,
    kTanh,
    kGelu,
    kGeluTanh,
    kErf,
    kExp,
  };

  Kind kind = Kind::kNone;
  float alpha = 0;
  float beta = 0;
};

}  // namespace cuboid
