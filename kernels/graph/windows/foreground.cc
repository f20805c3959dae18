#include "kernels/graph/windows/foreground.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace cuboid {
namespace {

using Rule = Foreground::Rule;

// How far the logits of skipped voxels lie from a decision. FP16 holds their probabilities as 0.
constexpr float kCertainLogit = 20;

}  // namespace

ForegroundTest::ForegroundTest(const Foreground& foreground, int64_t channels,
                               float least_probability, int64_t passes)
    : rule_(foreground.rule),
      are_probabilities_(foreground.are_probabilities),
      least_probability_(least_probability),
      passes_(static_cast<float>(passes)) {
  const bool competes = rule_ != Rule::kThreshold;
  for (int64_t channel = competes ? 1 : 0; channel < channels; ++channel) {
    if (!foreground.channels || std::ranges::count(*foreground.channels, channel) > 0) {
      wanted_.push_back(channel);
    }
  }
  if (competes) {
    bound_ = std::log(least_probability_ / static_cast<float>(channels));
    background_.assign(channels, are_probabilities_ ? 0 : -kCertainLogit);
    background_[0] = are_probabilities_ ? 1 : kCertainLogit;
  } else if (are_probabilities_) {
    bound_ = foreground.threshold * 2 * least_probability_;
    background_.assign(channels, 0);
  } else {
    bound_ = foreground.threshold + std::log(least_probability_ / (1 - least_probability_));
    background_.assign(channels, foreground.threshold - kCertainLogit);
  }
  bound_ *= passes_;
}

bool ForegroundTest::FindsAny(const float* scores, int64_t voxels) const {
  for (; voxels-- > 0; scores += background_.size()) {
    if (rule_ == Rule::kUnknown && !(scores[0] >= 0)) return true;
    const bool competes = rule_ != Rule::kThreshold;
    const float bound = competes ? scores[0] + bound_ : bound_;
    const auto is_low = [&](int64_t channel) { return scores[channel] < bound; };
    if (!(competes && are_probabilities_) && std::ranges::all_of(wanted_, is_low)) continue;
    if (!competes || MayWin(scores)) return true;
  }
  return false;
}

bool ForegroundTest::MayWin(const float* scores) const {
  const std::span all(scores, background_.size());
  const float largest = std::ranges::max(all);
  const auto weight = [&](float score) {
    return are_probabilities_ ? score : std::exp((score - largest) / passes_);
  };
  float total = 0;
  float wanted = 0;
  for (const float score : all) total += weight(score);
  for (const int64_t channel : wanted_) wanted += weight(scores[channel]);
  return !(wanted < least_probability_ * total);
}

void ForegroundTest::FillWithBackground(float* scores, int64_t voxels) const {
  while (voxels-- > 0) {
    for (const float score : background_) *scores++ = score;
  }
}

}  // namespace cuboid
