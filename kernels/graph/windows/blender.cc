#include "kernels/graph/windows/blender.h"

#include <algorithm>

namespace cuboid {
namespace {

constexpr float kMonaiFloor = 1e-3F;

// Calls body(plane, row) in tasks of a worthwhile size.
template <typename Body>
void ForEachRow(const Team& team, Range planes, Range rows, int64_t row_floats, const Body& body) {
  constexpr int64_t kTaskFloats = int64_t{1} << 15;
  const int64_t total = planes.size() * rows.size();
  const int64_t tasks = CeilDiv(total, CeilDiv(kTaskFloats, row_floats));
  ParallelFor(team, tasks, [&](int64_t task, int /*thread*/) {
    const Range part = EvenPart(total, tasks, task);
    for (int64_t i = part.begin; i < part.end; ++i) {
      body(planes.begin + i / rows.size(), rows.begin + i % rows.size());
    }
  });
}

}  // namespace

Blender::Blender(const Machine& machine, const Tiling& tiling, const SlidingWindowOptions& options,
                 int64_t channels)
    : kernels_(&KernelsFor<BlendKernels>(machine.isa)),
      tiling_(&tiling),
      channels_(channels),
      floor_(options.rule == SlidingWindowOptions::Rule::kMonai ? kMonaiFloor : 0),
      passes_(options.mirror ? kMirrorPasses : 1) {
  for (const float weight : tiling[2].weights()) {
    row_weights_.insert(row_weights_.end(), channels, weight);
  }
}

void Blender::Clear(const Team& team, const Planes& sums, Range planes) const {
  const int64_t row = (*tiling_)[2].length() * channels_;
  ForEachRow(team, planes, {0, (*tiling_)[1].length()}, row, [&](int64_t plane, int64_t y) {
    std::fill_n(sums.at<float>(plane) + y * row, row, 0.0F);
  });
}

void Blender::Add(const Team& team, const Planes& sums, const WindowPlace& place,
                  const float* scores) const {
  const AxisTiling& depth = (*tiling_)[0];
  const AxisTiling& height = (*tiling_)[1];
  const AxisTiling& width = (*tiling_)[2];
  const Axes3 start = {depth.Start(place.index[0]), height.Start(place.index[1]),
                       width.Start(place.index[2])};
  const Range xs = width.Covered(place.index[2]);
  const int64_t skipped = (xs.begin - start[2]) * channels_;
  const int64_t count = xs.size() * channels_;
  ForEachRow(team, depth.Covered(place.index[0]), height.Covered(place.index[1]), count,
             [&](int64_t z, int64_t y) {
               const int64_t i = z - start[0];
               const int64_t j = y - start[1];
               kernels_->add_weighted(
                   sums.at<float>(place.batch * depth.length() + z) +
                       (y * width.length() + xs.begin) * channels_,
                   scores + (i * height.window() + j) * std::ssize(row_weights_) + skipped,
                   row_weights_.data() + skipped, depth.weights()[i] * height.weights()[j], floor_,
                   count);
             });
}

void Blender::Average(const Team& team, const Planes& sums, Range planes) const {
  const int64_t width = (*tiling_)[2].length();
  ForEachRow(team, planes, {0, (*tiling_)[1].length()}, width * channels_,
             [&](int64_t plane, int64_t y) {
               std::array<float, 1024> totals;
               for (int64_t x = 0; x < width; x += std::ssize(totals)) {
                 const Range xs = {x, std::min(x + std::ssize(totals), width)};
                 TotalWeights(plane % (*tiling_)[0].length(), y, xs, totals.data());
                 kernels_->divide(sums.at<float>(plane) + (y * width + x) * channels_,
                                  totals.data(), xs.size(), channels_);
               }
             });
}

void Blender::TotalWeights(int64_t z, int64_t y, Range xs, float* totals) const {
  const auto& [depth, height, width] = *tiling_;
  const Range planes = depth.Covering({z, z + 1});
  const Range rows = height.Covering({y, y + 1});
  const Range columns = width.Covering(xs);
  std::fill_n(totals, xs.size(), 0.0F);
  for (int64_t i = planes.begin; i < planes.end; ++i) {
    for (int64_t j = rows.begin; j < rows.end; ++j) {
      const float factor =
          depth.weights()[z - depth.Start(i)] * height.weights()[y - height.Start(j)];
      for (int64_t k = columns.begin; k < columns.end; ++k) {
        const int64_t start = width.Start(k);
        const int64_t end = std::min(start + width.window(), xs.end);
        for (int64_t x = std::max(start, xs.begin); x < end; ++x) {
          totals[x - xs.begin] += passes_ * std::max(factor * width.weights()[x - start], floor_);
        }
      }
    }
  }
}

}  // namespace cuboid
