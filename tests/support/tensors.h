// Seeded tensors and comparisons for the tests.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "kernels/base/tensor.h"

namespace cuboid::testing {

using Random = std::mt19937;

// Both ends included.
int64_t Between(Random& random, int64_t low, int64_t high);

// Standard normal values for floating-point types, and any bits for the others.
Tensor RandomTensor(Random& random, const TensorSpec& spec);

std::vector<double> ToDoubles(const Tensor& tensor);
Tensor FromDoubles(const TensorSpec& spec, std::span<const double> values);

bool SameBits(const Tensor& a, const Tensor& b);

// The largest error as a share of the largest finite expected magnitude. Infinite if the sizes
// differ, or unless each NaN and each Inf, with its sign, is in both.
double RelativeError(const Tensor& actual, std::span<const double> expected);

}  // namespace cuboid::testing
