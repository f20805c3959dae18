#include "kernels/simd/blend_kernels.h"

#include <cmath>

#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

void AddWeighted(float* sums, float* errors, const float* scores, const float* weights,
                 float factor, float floor, int64_t count) {
  int64_t i = 0;
  for (; errors && i < count; ++i) {
    const float term = scores[i] * std::max(factor * weights[i], floor) - errors[i];
    const float sum = sums[i] + term;
    // An infinite sum would otherwise make the next one NaN.
    errors[i] = std::isfinite(sum) ? (sum - sums[i]) - term : 0;
    sums[i] = sum;
  }
  for (; i + kLanes <= count; i += kLanes) {
    const Vector weight = hn::Max(hn::Mul(Splat(factor), LoadVector(weights + i)), Splat(floor));
    StoreVector(hn::Add(LoadVector(sums + i), hn::Mul(LoadVector(scores + i), weight)), sums + i);
  }
  for (; i < count; ++i) sums[i] += scores[i] * std::max(factor * weights[i], floor);
}

void AddReversed(float* sums, const float* row, int64_t voxels, int64_t channels) {
  for (int64_t voxel = voxels; voxel-- > 0; sums += channels) {
    const float* from = row + voxel * channels;
    int64_t i = 0;
    for (; i + kLanes <= channels; i += kLanes) {
      StoreVector(hn::Add(LoadVector(sums + i), LoadVector(from + i)), sums + i);
    }
    for (; i < channels; ++i) sums[i] += from[i];
  }
}

void Divide(float* sums, const double* totals, int64_t voxels, int64_t channels) {
  for (int64_t voxel = 0; voxel < voxels; ++voxel, sums += channels) {
    const auto inverse = static_cast<float>(1 / totals[voxel]);
    for (int64_t channel = 0; channel < channels; ++channel) sums[channel] *= inverse;
  }
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const BlendKernels& BlendKernels::Compiled<kCompiledIsa>() {
  static constexpr BlendKernels kKernels = {HWY_NAMESPACE::AddWeighted, HWY_NAMESPACE::AddReversed,
                                            HWY_NAMESPACE::Divide};
  return kKernels;
}

}  // namespace cuboid
