#include "kernels/ops/stencil/axis_taps.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace cuboid {
namespace {

int64_t FloorDiv(int64_t a, int64_t b) { return a >= 0 ? a / b : -CeilDiv(-a, b); }

// The indices t in [0, count) for which first + t * step lies in `range`.
Range IndicesWithin(int64_t first, int64_t step, int64_t count, Range range) {
  if (step < 0) return IndicesWithin(-first, -step, count, {1 - range.end, 1 - range.begin});
  const auto index_from = [&](int64_t value) {
    return std::clamp<int64_t>(-FloorDiv(first - value, step), 0, count);
  };
  return {index_from(range.begin), index_from(range.end)};
}

// Segments that still have all their taps, inside the input or not. A transposed stencil has one
// for each output within a stride; it gathers only the taps that land there.
std::vector<TapSegment> Phases(const StencilAxis& axis) {
  if (!axis.transposed) {
    return {{{0, 1, axis.output}, {0, 1, axis.taps}, -axis.pad_before, axis.stride, axis.dilation}};
  }
  std::vector<TapSegment> phases(std::min(axis.stride, axis.output));
  for (int64_t phase = 0; phase < std::ssize(phases); ++phase) {
    phases[phase].outputs = {phase, axis.stride, CeilDiv(axis.output - phase, axis.stride)};
  }
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  const int64_t tap_step = axis.stride / common;
  for (int64_t tap = 0; tap < std::min(axis.taps, tap_step); ++tap) {
    const int64_t lands = tap * axis.dilation - axis.pad_before;
    const int64_t shift = FloorDiv(lands, axis.stride);
    const int64_t phase = lands - shift * axis.stride;
    if (phase >= std::ssize(phases)) continue;
    phases[phase].taps = {tap, tap_step, CeilDiv(axis.taps - tap, tap_step)};
    phases[phase].first_input = -shift;
    phases[phase].input_tap_step = -axis.dilation / common;
  }
  return phases;
}

}  // namespace

TapSegment TapSegment::Within(Range range) const {
  const Range kept = IndicesWithin(outputs.first, outputs.step, outputs.count, range);
  TapSegment part = *this;
  part.outputs = {outputs[kept.begin], outputs.step, kept.size()};
  part.first_input += kept.begin * input_step;
  return part;
}

std::vector<TapSegment> SegmentsOf(const StencilAxis& axis) {
  std::vector<TapSegment> segments;
  for (const TapSegment& phase : Phases(axis)) {
    const auto taps_of = [&](int64_t output) {
      const auto within = [&](Range range) {
        return IndicesWithin(phase.first_input + output * phase.input_step, phase.input_tap_step,
                             phase.taps.count, range);
      };
      return std::tuple(within({0, axis.input}),
                        within({-axis.pad_before, axis.input + axis.pad_after}));
    };
    for (int64_t begin = 0, end = 0; begin < phase.outputs.count; begin = end) {
      // The bounds of the taps move one way only, so the segment's end can be bisected.
      end = begin + 1;
      for (int64_t beyond = phase.outputs.count; end < beyond;) {
        const int64_t middle = end + (beyond - end) / 2;
        if (taps_of(middle) == taps_of(begin)) {
          end = middle + 1;
        } else {
          beyond = middle;
        }
      }
      const auto [inside, padded] = taps_of(begin);
      TapSegment segment = phase.Within({phase.outputs[begin], phase.outputs[end]});
      segment.taps = {phase.taps[inside.begin], phase.taps.step, inside.size()};
      segment.first_input += inside.begin * phase.input_tap_step;
      segment.padded_taps = padded.size();
      segments.push_back(segment);
    }
  }
  return segments;
}

}  // namespace cuboid
