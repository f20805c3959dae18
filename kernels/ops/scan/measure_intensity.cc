// MeasureIntensity, of intensity.h: means, deviations and exact percentiles.

#include <bit>
#include <cmath>
#include <memory>

#include "kernels/ops/scan/intensity.h"
#include "kernels/ops/scan/volume.h"

namespace cuboid::scan {
namespace {

using Voxels = IntensityRule::Voxels;

struct Moments {
  double count = 0;
  double mean = 0;
  // Of the distances from the mean, so that a level of -1000 cancels nothing.
  double squares = 0;
  float least = IntensityRule::kNoLimits[1];
  float most = IntensityRule::kNoLimits[0];

  void Add(const Moments& more) {
    if (more.count == 0) return;
    const double shift = more.mean - mean;
    const double share = more.count / (count + more.count);
    squares += more.squares + shift * shift * count * share;
    mean += shift * share;
    count += more.count;
    least = std::min(least, more.least);
    most = std::max(most, more.most);
  }
};

Moments MomentsOf(std::span<const float> values) {
  if (values.empty()) return {};
  const double pivot = values[0];
  double sum = 0;
  double squares = 0;
  float least = values[0];
  float most = values[0];
#pragma omp simd reduction(+ : sum, squares) reduction(min : least) reduction(max : most)
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = values[i];
    const double distance = value - pivot;
    sum += distance;
    squares += distance * distance;
    least = value < least ? value : least;
    most = value > most ? value : most;
  }
  const auto count = static_cast<double>(values.size());
  return {count, pivot + sum / count, std::max(squares - sum * sum / count, 0.0), least, most};
}

// Keys sort as their floats do.
uint32_t KeyOf(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}
float ValueOf(uint32_t key) { return std::bit_cast<float>(key >> 31 != 0 ? key ^ 1U << 31 : ~key); }

class MeasureOperator final : public Operator {
 public:
  MeasureOperator(const MeasureIntensity& node, Specs inputs)
      : Operator(node.Output(inputs)),
        node_(node),
        input_(inputs[0]),
        row_{input_.shape[3] * input_.shape[4]} {}

  int64_t ScratchBytes(int threads) const override {
    return row_.bytes(threads) +
           std::max(kCounts.bytes(threads), input_.shape[1] * int64_t{sizeof(Moments)});
  }

  void Run(const RunArguments& arguments) const override {
    auto* results = arguments.output.at<std::array<double, 2>>(0);
    for (int64_t c = 0; c < input_.shape[4]; ++c) {
      if (!node_.rules[c].is_measured()) {
        results[c] = {0, 1};
      } else {
        results[c] = node_.joint && c > 0 ? results[0] : Measure(arguments, c);
      }
    }
  }

 private:
  // Each of the two percentiles lies between two ranks.
  static constexpr int kRanks = 4;
  static constexpr int kDigitBits = 11;
  static constexpr int64_t kDigits = int64_t{1} << kDigitBits;
  static constexpr PerThread<int64_t> kCounts = {kRanks * kDigits};

  std::array<double, 2> Measure(const RunArguments& arguments, int64_t channel) const {
    // Summed by plane, so that the number of threads changes no bit.
    const std::span planes(reinterpret_cast<Moments*>(Tallies(arguments)), input_.shape[1]);
    std::ranges::fill(planes, Moments{});
    ForEachChosenRow(arguments, channel, [&](std::span<const float> values, int64_t plane, int) {
      planes[plane].Add(MomentsOf(values));
    });
    Moments all;
    for (const Moments& plane : planes) all.Add(plane);
    if (all.count == 0) return {0, 1};
    const auto& percentiles = node_.rules[channel].percentiles;
    if (!percentiles) return {all.mean, std::sqrt(all.squares / all.count)};
    std::array<double, 2> ends = {all.least, all.most};
    if (*percentiles != std::array<double, 2>{0, 100}) {
      ends = Percentiles(arguments, channel, all.count);
    }
    return {ends[0], ends[1] - ends[0]};
  }

  // Finds the key of each rank a digit at a time, by counting the keys that begin as it does.
  std::array<double, 2> Percentiles(const RunArguments& arguments, int64_t channel,
                                    double count) const {
    std::array<int64_t, kRanks> ranks;
    std::array<double, 2> fractions;
    for (size_t p = 0; p < 2; ++p) {
      const double place = (*node_.rules[channel].percentiles)[p] / 100 * (count - 1);
      ranks[2 * p] = static_cast<int64_t>(place);
      ranks[2 * p + 1] = static_cast<int64_t>(std::ceil(place));
      fractions[p] = place - std::floor(place);
    }
    std::array<uint64_t, kRanks> prefixes = {};
    std::byte* tallies = Tallies(arguments);
    const int threads = arguments.team.threads;
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
      // Ranks that begin alike share the counts of the first of them.
      const auto slot_of = [before = prefixes](uint64_t prefix) {
        return std::ranges::find(before, prefix) - before.begin();
      };
      std::fill_n(tallies, kCounts.bytes(threads), std::byte{0});
      ForEachChosenRow(arguments, channel, [&](std::span<const float> values, int64_t, int thread) {
        int64_t* counts = kCounts.at(tallies, thread);
        for (const float value : values) {
          const uint64_t digits = KeyOf(value) >> shift;
          const int64_t slot = slot_of(digits >> kDigitBits);
          if (slot < kRanks) ++counts[slot * kDigits + digits % kDigits];
        }
      });
      for (int r = 0; r < kRanks; ++r) {
        const int64_t first = slot_of(prefixes[r]) * kDigits;
        int64_t digit = 0;
        for (; digit + 1 < kDigits; ++digit) {
          int64_t here = 0;
          for (int t = 0; t < threads; ++t) here += kCounts.at(tallies, t)[first + digit];
          if (ranks[r] < here) break;
          ranks[r] -= here;
        }
        prefixes[r] = prefixes[r] << kDigitBits | digit;
      }
    }
    const auto between = [&](size_t p) {
      const double below = ValueOf(static_cast<uint32_t>(prefixes[2 * p]));
      const double above = ValueOf(static_cast<uint32_t>(prefixes[2 * p + 1]));
      return std::lerp(below, above, fractions[p]);
    };
    return {between(0), between(1)};
  }

  std::byte* Tallies(const RunArguments& arguments) const {
    return arguments.scratch + row_.bytes(arguments.team.threads);
  }

  // Calls visit(values, plane, thread) with what a channel's rule measures in each row. One thread
  // has all the rows of a plane.
  template <typename Visit>
  void ForEachChosenRow(const RunArguments& arguments, int64_t channel, const Visit& visit) const {
    const IntensityRule& rule = node_.rules[channel];
    const int64_t width = input_.shape[3];
    const int64_t channels = input_.shape[4];
    const Range chosen = node_.joint ? Range{0, channels} : Range{channel, channel + 1};
    const bool takes_all = chosen.size() == channels && rule.voxels == Voxels::kAll &&
                           rule.clip == IntensityRule::kNoLimits;
    ParallelFor(arguments.team, input_.shape[1], [&](int64_t plane, int thread) {
      float* kept = row_.at(arguments.scratch, thread);
      for (int64_t row = 0; row < input_.shape[2]; ++row) {
        const float* values = ReadValues(input_.type, arguments.inputs[0].at<std::byte>(plane),
                                         row * row_.count, row_.count, kept);
        if (takes_all) {
          visit(std::span(values, row_.count), plane, thread);
          continue;
        }
        const uint8_t* mask = rule.voxels == Voxels::kMasked
                                  ? arguments.inputs.back().at<uint8_t>(plane) + row * width
                                  : nullptr;
        size_t count = 0;
        for (int64_t x = 0; x < width; ++x) {
          for (int64_t c = chosen.begin; c < chosen.end; ++c) {
            const float value = values[x * channels + c];
            kept[count] = Clamp(value, rule.clip[0], rule.clip[1]);
            count += mask ? mask[x] != 0 : rule.voxels == Voxels::kAll || value != 0;
          }
        }
        visit(std::span(kept, count), plane, thread);
      }
    });
  }

  MeasureIntensity node_;
  TensorSpec input_;
  PerThread<float> row_;
};

}  // namespace

TensorSpec MeasureIntensity::Output(Specs inputs) const {
  return {DataType::kFp64, {NormalizeIntensity{rules}.Output(inputs).shape[4], 2}};
}

OperatorPtr MeasureIntensity::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<MeasureOperator>(*this, inputs);
}

}  // namespace cuboid::scan
