#include "kernels/ops/conv/panels.h"

#include <algorithm>

#include "kernels/base/text.h"

namespace cuboid {

namespace {

int FoldFor(const DirectKernels& kernels, const ConvProblem& problem) {
  const int64_t lanes = kernels.lanes;
  if (lanes < 4 || problem.inputs % 2 != 0) return 1;
  if (problem.outputs * 4 <= lanes && problem.inputs % 4 == 0) return 4;
  if (problem.outputs * 2 <= lanes) return 2;
  // Beyond one vector it saves loads or half a vector, which must pay for the unfolding.
  constexpr double kLeastProducts = 24;
  const bool is_worthwhile =
      problem.TapsPerOutput() * static_cast<double>(problem.inputs) >= kLeastProducts;
  return is_worthwhile && problem.outputs * 2 <= 3 * lanes ? 2 : 1;
}

}  // namespace

Panels::Panels(const Machine& machine, const ConvProblem& problem, Use use) : problem_(problem) {
  const DirectKernels& kernels = KernelsFor<DirectKernels>(machine.isa);
  if (use == Use::kOnePlane) fold_ = FoldFor(kernels, problem);
  vector_channels_ = kernels.lanes / fold_;
  vector_floats_ = CheckedMul(problem.geometry.taps() * problem.inputs, vector_channels_);
  group_vectors_ = CeilDiv(problem.outputs, vector_channels_);
  // A panel of one vector is slow, so three stay together.
  const int widest = use == Use::kDepthTile ? 2 : group_vectors_ == 3 ? 3 : kernels.panel_vectors;
  per_group_ = CeilDiv(group_vectors_, widest);
  count_ = per_group_ * problem.groups;
  const int64_t panel_bytes = vector_floats_ * VectorsInGroup(0).size() * 4;
  per_part_ = std::clamp<int64_t>(machine.l2_bytes / 2 / panel_bytes, 1, count_);
}

double Panels::TapCost() const {
  // A tile of one vector has a load for each product, and waits for them.
  const double stalls = group_vectors_ > 1 ? 1 : fold_ == 4 ? 1.8 : 1.4;
  return static_cast<double>(products_per_tap()) * stalls;
}

Range Panels::PanelsOf(int64_t part) const {
  return {part * per_part_, std::min((part + 1) * per_part_, count_)};
}

// Only the last is narrower than the others, so that all start on cache lines.
Range Panels::VectorsInGroup(int64_t panel) const {
  const int64_t width = CeilDiv(group_vectors_, per_group_);
  const int64_t first = panel % per_group_ * width;
  return {first, std::min(first + width, group_vectors_)};
}

Range Panels::ChannelsOf(int64_t panel) const {
  const Range vectors = VectorsInGroup(panel);
  const int64_t first = GroupOf(panel) * problem_.outputs;
  return {first + vectors.begin * vector_channels_,
          first + std::min(vectors.end * vector_channels_, problem_.outputs)};
}

int64_t Panels::OffsetOf(int64_t panel) const {
  return (GroupOf(panel) * group_vectors_ + VectorsInGroup(panel).begin) * vector_floats_;
}

PanelRun Panels::RunFrom(Range panels, const float* packed) const {
  constexpr int64_t kCachedFloats = 7 << 10;
  const Range channels = ChannelsOf(panels.begin);
  const int64_t step = VectorsInGroup(panels.begin).size() * vector_floats_;
  const int64_t as_wide = (problem_.outputs - channels.begin % problem_.outputs) / channels.size();
  return {packed + OffsetOf(panels.begin), channels,
          std::clamp<int64_t>(kCachedFloats / step, 1, std::min(as_wide, panels.size())), step};
}

Packing Panels::packing() const {
  return {1, RoundUp(CheckedMul(vector_floats_ * 4, vectors()), kCacheLine),
          problem_.PackingKey(StrCat("panels ", vector_channels_, " ", fold_, " ", per_group_))};
}

void Panels::Pack(const Team& team, const float* filter, float* packed) const {
  const ConvProblem& p = problem_;
  const int64_t taps = p.geometry.taps();
  ParallelFor(team, count_ * taps, [&](int64_t task, int) {
    const int64_t panel = task / taps;
    const Range channels = ChannelsOf(panel);
    const int64_t width = RoundUp(channels.size(), vector_channels_);
    const float* from = filter + p.TapOffset(task % taps) + GroupOf(panel) * p.group_stride +
                        channels.begin % p.outputs * p.output_stride;
    float* to = packed + OffsetOf(panel) + task % taps * p.inputs * width;
    for (int64_t first = 0; first < p.inputs; first += fold_) {
      for (int64_t o = 0; o < width; ++o) {
        for (int64_t i = first; i < first + fold_; ++i) {
          *to++ = o < channels.size() ? from[i * p.input_stride + o * p.output_stride] : 0;
        }
      }
    }
  });
}

}  // namespace cuboid
