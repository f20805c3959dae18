#include "kernels/graph/windows/tiling.h"

#include <algorithm>
#include <cmath>

namespace cuboid {

AxisTiling::AxisTiling(int64_t length, const SlidingWindowOptions& options, int axis)
    : length_(length),
      whole_length_(options.part ? (*options.part)[axis].length : length),
      weights_(options.window[axis], 1) {
  const bool monai = options.rule == SlidingWindowOptions::Rule::kMonai;
  const auto size = static_cast<double>(window());
  if (whole_length_ > window()) {
    const auto slack = static_cast<double>(whole_length_ - window());
    // nnU-Net's users give the step itself, and 1 - (1 - 0.1) is a little under 0.1.
    const double share =
        monai ? 1 - options.overlap : std::round((1 - options.overlap) * 1e12) / 1e12;
    // A step below 1 would only repeat windows.
    const double longest = std::max(size * share, 1.0);
    const double steps = std::ceil(slack / (monai ? std::trunc(longest) : longest));
    count_ = whole_count_ = static_cast<int64_t>(steps) + 1;
    step_ = monai ? std::trunc(longest) : slack / steps;
  }
  if (options.part) {
    const Range windows = (*options.part)[axis].windows;
    count_ = windows.size();
    first_window_ = windows.begin;
    first_element_ = std::max<int64_t>(StartInWhole(first_window_), 0);
  }
  if (options.blend == SlidingWindowOptions::Blend::kConstant) return;
  const double centre = monai ? (size - 1) / 2 : std::floor(size / 2);
  for (int64_t i = 0; i < window(); ++i) {
    const double sigmas = (static_cast<double>(i) - centre) / (size / 8);
    weights_[i] = static_cast<float>(std::exp(-sigmas * sigmas / 2));
  }
}

std::vector<float> AxisTiling::WeightsOfChannels(int64_t channels) const {
  std::vector<float> repeated;
  for (const float weight : weights_) repeated.insert(repeated.end(), channels, weight);
  return repeated;
}

int64_t AxisTiling::Start(int64_t index) const {
  return StartInWhole(first_window_ + index) - first_element_;
}

int64_t AxisTiling::StartInWhole(int64_t index) const {
  const int64_t last = whole_length_ - window();
  if (last <= 0) return last / 2;
  if (index + 1 == whole_count_) return last;
  // Rounds half to even, as NumPy does.
  return std::min<int64_t>(std::llrint(step_ * static_cast<double>(index)), last);
}

Range AxisTiling::Covered(int64_t index) const {
  const int64_t start = Start(index);
  return {std::max<int64_t>(start, 0), std::min(start + window(), length_)};
}

Range AxisTiling::Covering(Range elements) const {
  return {FirstStartingFrom(elements.begin - window() + 1), FirstStartingFrom(elements.end)};
}

Range AxisTiling::Core(int64_t index) const {
  const auto end_of = [&](int64_t i) { return (Start(i) + Start(i + 1) + window()) / 2; };
  return {index == 0 ? 0 : end_of(index - 1), index + 1 == count_ ? length_ : end_of(index)};
}

Range AxisTiling::CentredOn(Range elements) const {
  Range windows = Covering(elements);
  while (Core(windows.begin).end <= elements.begin) ++windows.begin;
  while (Core(windows.end - 1).begin >= elements.end) --windows.end;
  return windows;
}

int64_t AxisTiling::MostCovering() const {
  if (count_ == 1) return 1;
  return std::min(count_,
                  static_cast<int64_t>(std::ceil(static_cast<double>(window()) / step_)) + 1);
}

int64_t AxisTiling::FirstStartingFrom(int64_t position) const {
  Range candidates = {0, count_};
  while (!candidates.empty()) {
    const int64_t middle = candidates.begin + candidates.size() / 2;
    candidates = Start(middle) < position ? Range{middle + 1, candidates.end}
                                          : Range{candidates.begin, middle};
  }
  return candidates.begin;
}

Tiling TilingOf(SlidingWindowOptions options, const Shape& scores, const Shape& output) {
  std::copy_n(scores.begin() + 1, 3, options.window.begin());
  const auto along = [&](int axis) { return AxisTiling(output[axis + 1], options, axis); };
  return {along(0), along(1), along(2)};
}

std::vector<int> FlipsOf(const SlidingWindowOptions& options) {
  int allowed = 0;
  for (const int axis : options.mirror_axes) {
    if (options.window[axis] > 1) allowed |= 1 << axis;
  }
  std::vector<int> flips;
  for (int flip = 0; flip <= allowed; ++flip) {
    if ((flip & ~allowed) == 0) flips.push_back(flip);
  }
  return flips;
}

AxisMap WindowSources(const SlidingWindowOptions& options, int axis, int64_t length,
                      int64_t start) {
  const int64_t size = options.window[axis];
  return size <= length ? SliceMap(length, start, 1, size)
                        : PadMap(length, -start, size - length + start, options.pad_mode);
}

bool HasLongSums(const Tiling& tiling) {
  // An FP32 sum of this many like terms can be off by about 2e-6.
  constexpr int64_t kMaxPlainTerms = 128;
  int64_t terms = 1;
  for (const AxisTiling& axis : tiling) terms *= axis.MostCovering();
  return terms > kMaxPlainTerms;
}

}  // namespace cuboid
