// Each channel's sum and sum of squares over a few hundred voxels at most. They are kept in FP32
// about the first voxel, and so lose nothing to a large mean.
#pragma once

#include "kernels/base/shape.h"
#include "kernels/simd/pointwise.h"
#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

// For up to two vectors of channels.
class RunningMoments {
 public:
  template <int kVoxels, int kVectors>
  HWY_INLINE void Add(const Vector (&values)[kVoxels][kVectors], int64_t voxels = kVoxels) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (count_ == 0) {
        pivot_[v] = values[0][v];
        sum_[v] = square_[v] = Zeros();
      }
      Vector sum = values[0][v] - pivot_[v];
      Vector square = sum * sum;
      CUBOID_UNROLL for (int m = 1; m < kVoxels; ++m) {
        if (m >= voxels) break;
        const Vector x = values[m][v] - pivot_[v];
        sum += x;
        square = hn::MulAdd(x, x, square);
      }
      sum_[v] += sum;
      square_[v] += square;
    }
    count_ += voxels;
  }

  void AddTo(const Moments& moments, Range channels) const {
    if (count_ == 0) return;
    float pivots[2 * kLanes];
    float sums[2 * kLanes];
    float squares[2 * kLanes];
    for (int64_t v = 0; v < 2 && v * kLanes < channels.size(); ++v) {
      StoreVector(pivot_[v], pivots + v * kLanes);
      StoreVector(sum_[v], sums + v * kLanes);
      StoreVector(square_[v], squares + v * kLanes);
    }
    double* HWY_RESTRICT all_sums = moments.sums + channels.begin;
    double* HWY_RESTRICT all_squares = moments.squares + channels.begin;
    for (int64_t c = 0; c < channels.size(); ++c) {
      const double pivot = pivots[c];
      const double whole = pivot * static_cast<double>(count_) + sums[c];
      all_sums[c] += whole;
      all_squares[c] += squares[c] + pivot * (whole + sums[c]);
    }
  }

 private:
  int64_t count_ = 0;
  Vector pivot_[2];
  Vector sum_[2];
  Vector square_[2];
};

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
