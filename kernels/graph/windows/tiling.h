// Where sliding windows lie along one axis, and how much each of their voxels counts.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/base/shape.h"
#include "kernels/graph/windows/options.h"

namespace cuboid {

class AxisTiling {
 public:
  // `axis` is 0 to 2, and `length` is positive.
  AxisTiling(int64_t length, const SlidingWindowOptions& options, int axis);

  int64_t length() const { return length_; }
  int64_t window() const { return std::ssize(weights_); }
  int64_t count() const { return count_; }
  // One for each of a window's elements. A voxel's weight is the product over the axes.
  const std::vector<float>& weights() const { return weights_; }
  // Each of them `channels` times in a row.
  std::vector<float> WeightsOfChannels(int64_t channels) const;

  // Never decreases. Negative where the axis is shorter than the window, and so is padded.
  int64_t Start(int64_t index) const;
  // The part of the axis that a window covers.
  Range Covered(int64_t index) const;
  // The windows that cover any of `elements`.
  Range Covering(Range elements) const;
  // A window's core is what lies nearer to its centre than to any other's.
  Range Core(int64_t index) const;
  // The windows whose cores have any of `elements`, of which some must be on the axis.
  Range CentredOn(Range elements) const;
  // At most this many windows cover one element.
  int64_t MostCovering() const;

 private:
  int64_t StartInWhole(int64_t index) const;
  int64_t FirstStartingFrom(int64_t position) const;

  int64_t length_;
  int64_t count_ = 1;
  double step_ = 0;
  // These differ from the above for a block of a larger volume.
  int64_t whole_length_;
  int64_t whole_count_ = 1;
  int64_t first_window_ = 0;
  int64_t first_element_ = 0;
  std::vector<float> weights_;
};

using Tiling = std::array<AxisTiling, 3>;

// `scores` is a network's output, and `output` the blended volume. Both are [N, D, H, W, K].
Tiling TilingOf(SlidingWindowOptions options, const Shape& scores, const Shape& output);

// The flips to average over. In each, bit i says whether axis i is flipped. The first flips
// nothing.
std::vector<int> FlipsOf(const SlidingWindowOptions& options);

// Where the window at `start` takes its elements from, along an axis of the input.
AxisMap WindowSources(const SlidingWindowOptions& options, int axis, int64_t length, int64_t start);

// Whether so many windows cover a voxel that a plain FP32 sum of them would lose accuracy.
bool HasLongSums(const Tiling& tiling);

struct WindowPlace {
  int64_t batch = 0;
  // Which window along each axis.
  Axes3 index = {0, 0, 0};
};

}  // namespace cuboid
