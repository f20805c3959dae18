#include "kernels/ops/pool/axis_pool.h"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <numeric>

#include "kernels/ops/elementwise/scalar_math.h"
#include "kernels/ops/loops/along_axis.h"

namespace cuboid {
namespace {

// Lines that are pooled side by side. Element i of line k is at(i)[k * step].
template <typename At>
struct Lines {
  At at;
  int64_t step;
};
template <typename At>
Lines(At, int64_t) -> Lines<At>;

template <typename T, bool kMax>
class AxisPoolKernel final : public AlongAxisOperator {
 public:
  AxisPoolKernel(const TensorSpec& input, const StencilGeometry& geometry, int spatial_axis,
                 bool count_include_pad)
      : AlongAxisOperator(input, spatial_axis + 1, input.type, geometry.axes[spatial_axis].output),
        geometry_(geometry),
        axis_(geometry.axes[spatial_axis]),
        along_depth_(spatial_axis == 0),
        count_include_pad_(count_include_pad) {}

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    if (!along_depth_) return AlongAxisOperator::SlabEnd(begin, wanted);
    // Each slab reads a whole window again, which a slab this deep makes up for.
    const int64_t worthwhile = axis_.span() / axis_.stride / 4;
    return std::min(begin + std::max(wanted, worthwhile), RoundUp(begin + 1, axis_.output));
  }

  std::optional<Range> InputPlanes(int /*input*/, Range planes) const override {
    return along_depth_ ? geometry_.InputPlanes(planes) : planes;
  }

  int64_t Portions(Range planes) const override {
    if (!along_depth_) return AlongAxisOperator::Portions(planes);
    const int64_t touched = geometry_.InputPlanes(planes).size() + planes.size();
    return PortionsFor(2 * static_cast<double>(touched * stride()));
  }

  void Run(const RunArguments& arguments) const override {
    if (along_depth_) return RunAlongDepth(arguments);
    ForEachBlock<T, T>(arguments, [&](const T* input, T* output, int64_t rows, int64_t columns) {
      const int64_t input_row = length() * stride();
      const int64_t output_row = axis_.output * stride();
      const auto pool = [&](int64_t row, int64_t column, int64_t count, bool down_rows) {
        const T* from = input + row * input_row + column;
        T* to = output + row * output_row + column;
        Pool(Lines{[&](int64_t i) { return from + i * stride(); }, down_rows ? input_row : 1},
             Lines{[&](int64_t i) { return to + i * stride(); }, down_rows ? output_row : 1}, count,
             {0, axis_.output});
      };
      // A few channels do not fill a vector, so neighbouring rows do.
      const bool down_rows = columns < kRowsSideBySide;
      for (int64_t row = 0; row < rows; row += down_rows ? kRowsSideBySide : 1) {
        for (int64_t column = 0; column < columns; column += down_rows ? 1 : kMaxLines) {
          pool(row, column,
               down_rows ? std::min(kRowsSideBySide, rows - row)
                         : std::min(kMaxLines, columns - column),
               down_rows);
        }
      }
    });
  }

 private:
  using Total = std::conditional_t<kMax, T, double>;
  static constexpr Total kNothing = kMax ? -std::numeric_limits<Total>::infinity() : 0;
  static constexpr int64_t kRowsSideBySide = 8;

  static Total Join(Total a, Total b) { return kMax ? scalar::Max(a, b) : a + b; }

  void RunAlongDepth(const RunArguments& arguments) const {
    const int64_t entry = arguments.planes.begin / axis_.output;
    const int64_t first = arguments.planes.begin % axis_.output;
    ParallelForPortion(arguments, CeilDiv(stride(), kMaxLines), [&](int64_t task, int) {
      const int64_t column = task * kMaxLines;
      const auto from = [&](int64_t z) {
        return arguments.inputs[0].at<const T>(entry * length() + z) + column;
      };
      const auto to = [&](int64_t z) {
        return arguments.output.at<T>(entry * axis_.output + z) + column;
      };
      Pool(Lines{from, 1}, Lines{to, 1}, std::min(kMaxLines, stride() - column),
           {first, first + arguments.planes.size()});
    });
  }

  // The places of an output's taps that lie in `range`, a dilation apart. The end is a dilation
  // past the last.
  Range Taps(int64_t output, Range range) const {
    const int64_t first = output * axis_.stride - axis_.pad_before;
    const auto from = [&](int64_t place) {
      if (axis_.dilation == 1) return std::clamp(place, first, first + axis_.taps);
      const int64_t skipped = CeilDiv(std::max<int64_t>(place - first, 0), axis_.dilation);
      return first + std::min(skipped, axis_.taps) * axis_.dilation;
    };
    return {from(range.begin), from(range.end)};
  }
  Range Window(int64_t output) const { return Taps(output, {0, axis_.input}); }

  Total Factor(int64_t output) const {
    if (kMax) return 1;
    const Range counted = count_include_pad_
                              ? Taps(output, {-axis_.pad_before, axis_.input + axis_.pad_after})
                              : Window(output);
    return static_cast<Total>(axis_.dilation) / static_cast<Total>(counted.size());
  }

  // Windows that overlap share a pivot, the end of the first. One sweep back from it gives each its
  // part before the pivot, and one sweep forward the rest, so each input is read at most twice.
  template <typename In, typename Out>
  void Pool(const Lines<In>& input, const Lines<Out>& output, int64_t count, Range outputs) const {
    std::array<Total, kMaxLines> totals;
    const auto each = [count](int64_t step, const auto& visit) {
      if (step == 1) {
#pragma omp simd
        for (int64_t k = 0; k < count; ++k) visit(k, k);
      } else {
#pragma omp simd
        for (int64_t k = 0; k < count; ++k) visit(k, k * step);
      }
    };
    const auto take = [&](int64_t place) {
      const T* values = input.at(place);
      each(input.step, [&](int64_t k, int64_t at) { totals[k] = Join(totals[k], values[at]); });
    };
    // Only outputs this far apart have taps in common.
    const int64_t period = axis_.dilation / std::gcd(axis_.stride, axis_.dilation);
    for (int64_t phase = 0; phase < std::min(period, outputs.size()); ++phase) {
      for (int64_t first = outputs.begin + phase, end = 0; first < outputs.end; first = end) {
        const int64_t pivot = Window(first).end;
        end = first + period;
        while (end < outputs.end && Window(end).begin < pivot && !Window(end).empty())
          end += period;

        std::fill_n(totals.begin(), count, kNothing);
        for (int64_t o = end - period, place = pivot; o >= first; o -= period) {
          for (const int64_t begin = Window(o).begin; place > begin;) take(place -= axis_.dilation);
          T* to = output.at(o);
          const Total factor = Factor(o);
          each(output.step,
               [&](int64_t k, int64_t at) { to[at] = static_cast<T>(totals[k] * factor); });
        }
        std::fill_n(totals.begin(), count, kNothing);
        for (int64_t o = first + period, place = pivot; o < end; o += period) {
          for (const int64_t stop = Window(o).end; place < stop; place += axis_.dilation)
            take(place);
          T* to = output.at(o);
          const Total factor = Factor(o);
          each(output.step, [&](int64_t k, int64_t at) {
            to[at] = static_cast<T>(Join(to[at], totals[k] * factor));
          });
        }
      }
    }
  }

  StencilGeometry geometry_;
  StencilAxis axis_;
  bool along_depth_;
  bool count_include_pad_;
};

}  // namespace

op::Pool op::AxisPool::AsPool() const {
  PoolOptions own = options;
  for (int axis = 0; axis < 3; ++axis) {
    if (axis == spatial_axis) continue;
    own.size[axis] = own.stencil.strides[axis] = own.stencil.dilations[axis] = 1;
    own.stencil.padding.before[axis] = own.stencil.padding.after[axis] = 0;
  }
  return {own};
}

bool op::AxisPool::IsIdentity() const {
  const StencilOptions& stencil = options.stencil;
  return options.size[spatial_axis] == 1 && stencil.strides[spatial_axis] == 1 &&
         stencil.padding.before[spatial_axis] == 0 && stencil.padding.after[spatial_axis] == 0;
}

OperatorPtr op::AxisPool::Choose(const Target& /*target*/, Specs inputs) const {
  const TensorSpec& input = inputs[0];
  const PoolOptions own = AsPool().options;
  const auto geometry = StencilGeometry::Plan(input.shape, own.size, own.stencil, "window");
  return VisitFloatType(input.type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    if (own.kind == PoolOptions::Kind::kMax) {
      return std::make_shared<AxisPoolKernel<T, true>>(input, geometry, spatial_axis, false);
    }
    return std::make_shared<AxisPoolKernel<T, false>>(input, geometry, spatial_axis,
                                                      own.count_include_pad);
  });
}

}  // namespace cuboid
