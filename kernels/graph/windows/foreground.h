// Tells from a voxel's scores whether it may be anything but background.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/graph/windows/options.h"

namespace cuboid {

// Far below the half at which a label is given, since one pass must speak for the whole ensemble.
inline constexpr float kLookProbability = 0.05F;
// From here on, one pass needs no second look to confirm it.
inline constexpr float kSureProbability = 0.99F;
// For the ensemble's own scores, at the region's edge. Less would let a network that is never quite
// sure of its background grow the region over the whole scan.
inline constexpr float kGrowthProbability = 0.25F;

class ForegroundTest {
 public:
  // The scores have `channels` channels, and are the sum of `passes`. Wanted channels beyond those
  // are left out.
  ForegroundTest(const Foreground& foreground, int64_t channels, float least_probability,
                 int64_t passes = 1);

  // Whether any voxel of a row is wanted with at least that probability, or has a NaN.
  bool FindsAny(const float* scores, int64_t voxels) const;
  // Gives each voxel scores that are background beyond doubt.
  void FillWithBackground(float* scores, int64_t voxels) const;

 private:
  bool MayWin(const float* scores) const;

  Foreground::Rule rule_;
  bool are_probabilities_;
  float least_probability_;
  float passes_;
  Shape wanted_;
  // A voxel is background if all its wanted scores are under this. Where logits compete, it counts
  // from the first channel's, and only spares most voxels the softmax.
  float bound_ = 0;
  std::vector<float> background_;
};

}  // namespace cuboid
