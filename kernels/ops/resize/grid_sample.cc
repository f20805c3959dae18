#include "kernels/ops/resize/grid_sample.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "kernels/ops/loops/tiles.h"

namespace cuboid {
namespace {

using Mode = op::GridSample::Mode;
using Outside = op::GridSample::Outside;

constexpr int kMaxAxes = 3;

template <typename T>
class GridSampleKernel final : public Operator {
 public:
  GridSampleKernel(TensorSpec output, Shape input, const op::GridSample& options)
      : Operator(std::move(output)),
        input_(std::move(input)),
        strides_(DenseStrides(input_, 1)),
        options_(options) {}

  void Run(const RunArguments& arguments) const override {
    const int64_t channels = input_.back();
    const int64_t points = output().elements() / channels;
    const int64_t entry_points = points / input_[0];
    const int64_t axes = std::ssize(input_) - 2;
    ForEachTile(arguments, {0, 1}, {points, 1, channels * 8}, [&](const Tile& tile) {
      for (int64_t point = tile.rows.begin; point < tile.rows.end; ++point) {
        std::array<Taps, kMaxAxes> taps;
        for (int64_t k = 0; k < axes; ++k) {
          taps[kMaxAxes - 1 - k] = TapsAt(arguments.inputs[1].at<T>(0)[point * axes + k], axes - k);
        }
        Blend(taps, arguments.inputs[0].at<T>(0) + point / entry_points * strides_[0],
              arguments.output.at<T>(0) + point * channels);
      }
    });
  }

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 100); }

 private:
  // Along one axis. As they start, they suit an axis that the input lacks.
  struct Taps {
    int count = 1;
    std::array<int64_t, 4> offsets = {};
    std::array<T, 4> weights = {1};
  };

  // Brings a position onto the axis, unless what lies outside is zero.
  T Folded(T position, int64_t length) const {
    const auto last = static_cast<T>(length - 1);
    if (options_.outside == Outside::kZero) return position;
    const T margin = options_.align_corners ? 0 : 0.5;
    if (const T span = last + 2 * margin; options_.outside == Outside::kReflect && span > 0) {
      const T phase = std::fmod(std::abs(position + margin), 2 * span);
      position = std::min(phase, 2 * span - phase) - margin;
    }
    return std::clamp<T>(position, 0, last);
  }

  Taps TapsAt(T coordinate, int64_t axis) const {
    const int64_t length = input_[axis];
    const auto size = static_cast<T>(length);
    T position = options_.align_corners ? (coordinate + 1) / 2 * (size - 1)
                                        : ((coordinate + 1) * size - 1) / 2;
    if (options_.mode != Mode::kCubic) position = Folded(position, length);
    Taps taps = {0};
    const auto add = [&](T place, T weight) {
      place = Folded(place, length);
      // This also keeps out a position that is not finite.
      if (!(place >= 0 && place < size)) return;
      taps.offsets[taps.count] = std::min(static_cast<int64_t>(place), length - 1) * strides_[axis];
      taps.weights[taps.count++] = weight;
    };
    const T first = std::floor(position);
    const T t = position - first;
    if (options_.mode == Mode::kNearest) {
      add(std::nearbyint(position), 1);
    } else if (options_.mode == Mode::kLinear) {
      add(first, 1 - t);
      add(first + 1, t);
    } else {
      constexpr T kA = -0.75;
      const auto near = [](T x) { return ((kA + 2) * x - (kA + 3)) * x * x + 1; };
      const auto far = [](T x) { return kA * (((x - 5) * x + 8) * x - 4); };
      add(first - 1, far(1 + t));
      add(first, near(t));
      add(first + 1, near(1 - t));
      add(first + 2, far(2 - t));
    }
    return taps;
  }

  void Blend(const std::array<Taps, kMaxAxes>& taps, const T* input, T* output) const {
    const auto& [depth, height, width] = taps;
    const int64_t channels = input_.back();
    std::fill_n(output, channels, 0);
    for (int d = 0; d < depth.count; ++d) {
      for (int h = 0; h < height.count; ++h) {
        for (int w = 0; w < width.count; ++w) {
          const T* from = input + depth.offsets[d] + height.offsets[h] + width.offsets[w];
          const T weight = depth.weights[d] * height.weights[h] * width.weights[w];
          for (int64_t c = 0; c < channels; ++c) output[c] += weight * from[c];
        }
      }
    }
  }

  Shape input_;
  Shape strides_;
  op::GridSample options_;
};

}  // namespace

TensorSpec op::GridSample::Output(Specs inputs) const {
  const TensorSpec& input = inputs[0];
  const TensorSpec& grid = inputs[1];
  const int axes = input.rank() - 2;
  Require(axes >= 1 && axes <= kMaxAxes, "only 1 to 3 spatial axes are supported");
  Require(IsFloat(input.type) && grid.type == input.type,
          "only floating-point types are supported");
  Require(grid.rank() >= 2 && grid.shape[0] == input.shape[0] && grid.shape.back() == axes,
          "the grid must have the input's batch, and a coordinate for each spatial axis");
  Require(ElementCount(std::span(input.shape).subspan(1, axes)) > 0, "the input is empty");
  return WithLength(grid, grid.rank() - 1, input.shape.back());
}

OperatorPtr op::GridSample::Choose(const Target& /*target*/, Specs inputs) const {
  return VisitFloatType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<GridSampleKernel<T>>(Output(inputs), inputs[0].shape, *this);
  });
}

}  // namespace cuboid
