#include "kernels/ops/conv/winograd_filter.h"

#include <Eigen/Core>
#include <algorithm>
#include <vector>

#include "kernels/ops/conv/interpolation.h"

namespace cuboid {
namespace {

// From taps to points.
Eigen::MatrixXd AxisTransform(TileAxis axis) {
  if (axis == TileAxis::kF2x3Stride2) {
    return Eigen::MatrixXd{{1, 0, 0}, {0, 1, 0}, {1, 0, 1}, {0, 1, 0}, {0, 0, 1}};
  }
  return Interpolate(SizesOf(axis).outputs, SizesOf(axis).taps).from_taps;
}

using Cube = std::array<WeightBatch, kMaxTilePoints>;

// Transforms the middle axis of [outer][taps][inner].
void TransformAxis(const Eigen::MatrixXd& transform, int64_t outer, int64_t inner, const Cube& from,
                   Cube& to) {
  for (int64_t i = 0; i < outer; ++i) {
    for (int64_t p = 0; p < transform.rows(); ++p) {
      for (int64_t j = 0; j < inner; ++j) {
        WeightBatch sum = WeightBatch::Zero();
        for (int64_t k = 0; k < transform.cols(); ++k) {
          sum += transform(p, k) * from[(i * transform.cols() + k) * inner + j];
        }
        to[(i * transform.rows() + p) * inner + j] = sum;
      }
    }
  }
}

class TileTransform {
 public:
  TileTransform(const ConvProblem& problem, const TileShape& shape)
      : axes_{AxisTransform(shape[0]), AxisTransform(shape[1]), AxisTransform(shape[2])} {
    for (int64_t tap = 0; tap < problem.geometry.taps(); ++tap) {
      tap_offsets_.push_back(problem.TapOffset(tap));
    }
  }

  // read(offset) gives the weights of the tap that starts there in the filter.
  template <typename Read>
  void Apply(const Read& read, Cube& points) const {
    Cube other;
    for (size_t tap = 0; tap < tap_offsets_.size(); ++tap) other[tap] = read(tap_offsets_[tap]);
    TransformAxis(axes_[0], 1, axes_[1].cols() * axes_[2].cols(), other, points);
    TransformAxis(axes_[1], axes_[0].rows(), axes_[2].cols(), points, other);
    TransformAxis(axes_[2], axes_[0].rows() * axes_[1].rows(), 1, other, points);
  }

 private:
  std::array<Eigen::MatrixXd, 3> axes_;
  std::vector<int64_t> tap_offsets_;
};

}  // namespace

int64_t PointCount(const TileShape& shape) {
  return int64_t{SizesOf(shape[0]).points} * SizesOf(shape[1]).points * SizesOf(shape[2]).points;
}

int64_t PointWeights(const ConvProblem& problem, int64_t lanes) {
  const int64_t before_last = (problem.outputs - 1) / (2 * lanes) * (2 * lanes);
  const ProductPanel last(lanes, problem.outputs - before_last);
  return CheckedAdd(CheckedMul(problem.inputs, before_last),
                    CheckedMul(RoundUp(problem.inputs, last.fold), last.outputs));
}

void TransformFilter(const Team& team, const ConvProblem& problem, const TileShape& shape,
                     int64_t lanes, const float* filter, float* transformed) {
  const TileTransform transform(problem, shape);
  const int64_t point_weights = PointWeights(problem, lanes);
  const int64_t points = PointCount(shape);

  const int64_t panels = CeilDiv(problem.outputs, 2 * lanes);
  ParallelFor(team, panels * problem.inputs, [&](int64_t task, int) {
    const int64_t first_input = task % problem.inputs;
    const int64_t first = task / problem.inputs * 2 * lanes;
    const ProductPanel panel(lanes, problem.outputs - first);
    if (first_input % panel.fold != 0) return;
    const int64_t width = panel.outputs * panel.fold;
    Cube cube;
    for (int64_t o = 0; o < width; o += kBatchOutputs) {
      std::array<int64_t, kBatchOutputs> offsets;
      for (int64_t i = 0; i < kBatchOutputs; ++i) {
        const int64_t input = first_input + (o + i) % panel.fold;
        const int64_t output = first + (o + i) / panel.fold;
        offsets[i] = input < problem.inputs && output < problem.outputs
                         ? input * problem.input_stride + output * problem.output_stride
                         : -1;
      }
      const auto read = [&](int64_t tap) {
        WeightBatch batch;
        for (int64_t i = 0; i < kBatchOutputs; ++i)
          batch[i] = offsets[i] < 0 ? 0 : filter[tap + offsets[i]];
        return batch;
      };
      transform.Apply(read, cube);
      float* to = transformed + first * problem.inputs + first_input * panel.outputs + o;
      for (int64_t point = 0; point < points; ++point) {
        const Eigen::Array<float, kBatchOutputs, 1> rounded = cube[point].cast<float>();
        std::copy_n(rounded.data(), std::min<int64_t>(kBatchOutputs, width - o),
                    to + point * point_weights);
      }
    }
  });
}

void TransformFilter(const Team& team, const ConvProblem& problem, const TileShape& shape,
                     const Int16Filter& layout, const float* filter, std::byte* packed) {
  const TileTransform transform(problem, shape);
  const auto read = [&](int64_t /*tap*/, int64_t input, int64_t first, std::span<WeightBatch> to) {
    Cube cube;
    transform.Apply([&](int64_t tap) { return ReadBatch(problem, filter + tap, input, first); },
                    cube);
    std::copy_n(cube.begin(), to.size(), to.begin());
  };
  layout.Pack(team, filter, read, packed);
}

}  // namespace cuboid
