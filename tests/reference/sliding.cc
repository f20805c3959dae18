#include "tests/reference/sliding.h"

#include <algorithm>
#include <cmath>

namespace cuboid::reference {
namespace {

std::vector<int64_t> Starts(int64_t length, int64_t window, const Sliding& sliding) {
  if (length <= window) return {-((window - length) / 2)};
  const double step = static_cast<double>(window) * (1 - sliding.overlap);
  const auto last = static_cast<double>(length - window);
  std::vector<int64_t> starts;
  if (sliding.nnunet) {
    const double gaps = std::ceil(last / step);
    for (int i = 0; i <= gaps; ++i) starts.push_back(std::lrint(last / gaps * i));
    return starts;
  }
  for (int64_t at = 0; at + window < length;
       at += std::max<int64_t>(1, static_cast<int64_t>(step))) {
    starts.push_back(at);
  }
  starts.push_back(length - window);
  return starts;
}

double Weight(const Triple& at, const Sliding& sliding) {
  if (!sliding.gaussian) return 1;
  double exponent = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t size = sliding.window[axis];
    const int64_t twice_centre = sliding.nnunet ? size / 2 * 2 : size - 1;
    exponent += std::pow(
        static_cast<double>(2 * at[axis] - twice_centre) * 4 / static_cast<double>(size), 2);
  }
  return std::max(std::exp(-exponent / 2), sliding.nnunet ? 0 : 1e-3);
}

// Calls visit(place in the window, its voxel once flipped, its voxel in the volume) for the part of
// a window that lies inside the volume.
template <typename Visit>
void ForEachVoxel(const std::vector<int64_t>& shape, int64_t batch, const Triple& start,
                  const Triple& size, int flips, const Visit& visit) {
  for (int64_t i = 0; i < size[0] * size[1] * size[2]; ++i) {
    const Triple at = {i / size[2] / size[1], i / size[2] % size[1], i % size[2]};
    int64_t flipped = 0;
    int64_t voxel = batch;
    bool inside = true;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t index = start[axis] + at[axis];
      inside = inside && index >= 0 && index < shape[axis + 1];
      voxel = voxel * shape[axis + 1] + index;
      flipped =
          flipped * size[axis] + ((flips & 1 << axis) != 0 ? size[axis] - 1 - at[axis] : at[axis]);
    }
    if (inside) visit(at, flipped, voxel);
  }
}

}  // namespace

Array5 SlideWindows(const Array5& volume, const Sliding& sliding,
                    const std::function<Array5(const Array5&)>& network) {
  const std::vector<int64_t>& shape = volume.shape;
  const Triple& size = sliding.window;
  const int64_t channels = shape[4];
  const Array5 blank = {{1, size[0], size[1], size[2], channels},
                        std::vector<double>(size[0] * size[1] * size[2] * channels)};
  const int64_t classes = network(blank).shape[4];
  std::vector<double> totals(shape[0] * shape[1] * shape[2] * shape[3]);
  Array5 result = {{shape[0], shape[1], shape[2], shape[3], classes},
                   std::vector<double>(totals.size() * classes)};

  const auto add = [&](int64_t batch, const Triple& start, int flips) {
    Array5 window = blank;
    ForEachVoxel(shape, batch, start, size, flips, [&](const Triple&, int64_t to, int64_t from) {
      std::copy_n(&volume.values[from * channels], channels, &window.values[to * channels]);
    });
    const Array5 scores = network(window);
    ForEachVoxel(shape, batch, start, size, flips, [&](const Triple& at, int64_t from, int64_t to) {
      const double weight = Weight(at, sliding);
      totals[to] += weight;
      for (int64_t k = 0; k < classes; ++k) {
        result.values[to * classes + k] += weight * scores.values[from * classes + k];
      }
    });
  };
  for (int64_t pass = 0; pass < shape[0] * 8; ++pass) {
    if ((pass / shape[0] & ~sliding.mirror) != 0) continue;
    for (const int64_t z : Starts(shape[1], size[0], sliding)) {
      for (const int64_t y : Starts(shape[2], size[1], sliding)) {
        for (const int64_t x : Starts(shape[3], size[2], sliding)) {
          add(pass % shape[0], {z, y, x}, static_cast<int>(pass / shape[0]));
        }
      }
    }
  }
  for (size_t i = 0; i < result.values.size(); ++i) result.values[i] /= totals[i / classes];
  return result;
}

}  // namespace cuboid::reference
