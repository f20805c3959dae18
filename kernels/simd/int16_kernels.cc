// Winograd's products and direct convolution, on the register tile of int16_tile.h.
#include "kernels/simd/int16.h"
#include "kernels/simd/tile_epilogue.h"

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
#include "kernels/simd/int16_tile.h"
#include "kernels/simd/winograd.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// A tile has one, two or three times as many rows.
constexpr int kRowGranule = kInt16Rows / 3;
constexpr int64_t kPanelOutputs = int64_t{2} * kLanes;
constexpr int64_t kTileStride = kTileSlots * kLanes;

// The floats of a panel, for each of its vectors.
int64_t VectorFloats(const Int16Matrix& matrix) {
  return (1 + matrix.taps * CeilDiv(matrix.inputs, kLanes) * kPairs) * kLanes;
}

// Winograd.

// One point of some tiles. A tile that is not full repeats its last row.
template <bool kFull>
struct PointRows {
  const Int16Points& points;
  const float* first;
  int64_t count;

  template <typename Visit>
  HWY_INLINE void ForEachVector(const Visit& visit) const {
    const float* from = first;
    for (int64_t c = 0; c < points.first.inputs; c += kLanes, from += points.vector_stride) {
      visit(
          LoadVector(points.first.balance + c), [&](int64_t m) HWY_ATTR
          __attribute__((always_inline)) {
            return LoadVector(from + (kFull ? m : std::min(m, count - 1)) * kTileStride);
          });
    }
  }
};

template <int kRows, bool kFull>
HWY_NOINLINE void RoundPoint(const Int16Points& points, const float* first, int64_t count,
                             float* rounded) {
  RoundRows<kRows>(PointRows<kFull>{points, first, count}, rounded);
}

template <int kRows, int kVectors>
HWY_INLINE void MultiplyPanel(const float* rounded, const float* panel, int64_t vectors,
                              int64_t count, float* output, int64_t vector_stride,
                              PrefetchQueue& queue) {
  Vector sum[kRows][kVectors];
  Clear(sum);
  const float* pairs = rounded + kLanes;
  AddProducts(pairs, panel + int64_t{kVectors} * kLanes, vectors, queue, sum);
  Rescale(rounded, panel, sum);
  CUBOID_UNROLL for (int64_t m = 0; m < kRows; ++m) {
    if (m > kRows - kRowGranule && m == count) break;
    CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      StoreVector(sum[m][v], output + v * vector_stride + m * kTileStride);
    }
  }
}

// Meanwhile it fetches `later`, the input that is rounded next.
template <int kRows>
HWY_NOINLINE void MultiplyPoint(const Int16Points& points, const float* rounded, const float* panel,
                                int64_t count, float* output, const float* later,
                                PrefetchQueue& queue) {
  const int64_t vectors = CeilDiv(points.first.inputs, kLanes);
  const int64_t panel_floats = 2 * VectorFloats(points.first);
  const int64_t stride = points.vector_stride;
  int64_t unfetched = vectors;
  for (int64_t left = points.first.outputs; left > 0; left -= kPanelOutputs) {
    for (int i = 0; i < 2 && unfetched > 0; ++i, --unfetched, later += stride) {
      CUBOID_UNROLL for (int64_t m = 0; m < kRows; ++m) Prefetch(later, m * kTileStride);
    }
    if (left <= kLanes) {
      return MultiplyPanel<kRows, 1>(rounded, panel, vectors, count, output, stride, queue);
    }
    MultiplyPanel<kRows, 2>(rounded, panel, vectors, count, output, stride, queue);
    panel += panel_floats;
    output += 2 * stride;
  }
}

void MultiplyPoints(const Int16Points& points, PrefetchQueue& queue, std::byte* scratch) {
  static constexpr std::array kRound = {RoundPoint<kRowGranule, false>,
                                        RoundPoint<2 * kRowGranule, false>,
                                        RoundPoint<kInt16Rows, false>};
  static constexpr std::array kMultiply = {
      MultiplyPoint<kRowGranule>, MultiplyPoint<2 * kRowGranule>, MultiplyPoint<kInt16Rows>};
  struct Position {
    int64_t point = 0;
    int64_t tile = 0;
    int64_t offset() const { return point * kLanes + tile * kTileStride; }
  };
  const auto after = [&](Position at) {
    return at.tile + kInt16Rows < points.tiles ? Position{at.point, at.tile + kInt16Rows}
                                               : Position{at.point + 1, 0};
  };
  const auto rows_at = [&](Position at) {
    return std::min<int64_t>(points.tiles - at.tile, kInt16Rows);
  };
  const auto round = [&](Position at, float* to) {
    const int64_t rows = rows_at(at);
    (rows == kInt16Rows ? RoundPoint<kInt16Rows, true> : kRound[(rows - 1) / kRowGranule])(
        points, points.input + at.offset(), rows, to);
  };
  // Rounding is a long chain of dependent steps, so it runs one tile ahead of the products.
  auto* current = reinterpret_cast<float*>(scratch);
  auto* coming = reinterpret_cast<float*>(
      scratch + Int16Kernels{kLanes, kInt16Rows}.RowBytes(CeilDiv(points.first.inputs, kLanes)));
  round({}, current);
  for (Position at; at.point < points.count; at = after(at)) {
    const Position next = after(at);
    if (next.point < points.count) round(next, coming);
    const int64_t rows = rows_at(at);
    kMultiply[(rows - 1) / kRowGranule](
        points, current, points.first.panels + at.point * points.matrix_floats, rows,
        points.output + at.offset(), points.input + after(next).offset(), queue);
    std::swap(current, coming);
  }
}

// Direct convolution.

// Some voxels of a region. A tile that is not full repeats its first.
struct Patches {
  const StencilRegion& region;
  const Int16Matrix& matrix;
  const float* inputs[kInt16Rows];
  int64_t voxels[kInt16Rows];
  int64_t count;

  // Visits the input offset and the number of each tap.
  template <typename Visit>
  HWY_INLINE void ForEachTap(const Visit& visit) const {
    for (const TapRow& row : std::span(region.tap_rows, region.tap_row_count)) {
      for (int64_t t = 0; t < region.taps_per_row; ++t) {
        visit(row.input_offset + t * region.input_tap_step, row.tap + t * region.tap_step);
      }
    }
  }

  template <typename Visit>
  HWY_INLINE void ForEachVector(const Visit& visit) const {
    const int64_t channels = matrix.inputs;
    ForEachTap([&](int64_t offset, int64_t /*tap*/) HWY_ATTR __attribute__((always_inline)) {
      int64_t c = 0;
      for (; c + kLanes <= channels; c += kLanes) {
        visit(
            LoadVector(matrix.balance + c), [&](int64_t m) HWY_ATTR
            __attribute__((always_inline)) { return LoadVector(inputs[m] + offset + c); });
      }
      if (c == channels) return;
      visit(
          LoadVector(matrix.balance + c), [&](int64_t m) HWY_ATTR __attribute__((always_inline)) {
            return LoadFirst(inputs[m] + offset + c, channels - c);
          });
    });
  }
};

// Fetches what a tile's epilogue will read or write.
template <int kRows, int64_t kChannels, typename T>
HWY_INLINE void PrefetchVoxels(Voxels<T> plane, const int64_t* voxels, int64_t first_channel) {
  if (!plane.data) return;
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
    CUBOID_UNROLL for (int64_t c = 0; c < kChannels; c += kLineFloats) {
      Prefetch(plane.data, voxels[m] * plane.stride + first_channel + c);
    }
  }
}

template <int kRows, int kVectors>
HWY_NOINLINE void ConvolvePanel(const Patches& patches, const float* rounded, const float* panel,
                                Range channels, const OutputPlane& plane, bool is_finite,
                                PrefetchQueue& queue) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  if (!plane.streaming) PrefetchVoxels<kRows, kWidth>(plane.output, patches.voxels, channels.begin);
  PrefetchVoxels<kRows, kWidth>(plane.residual, patches.voxels, channels.begin);
  PrefetchVoxels<kRows, kWidth>(plane.late_residual, patches.voxels, channels.begin);
  const int64_t vectors = CeilDiv(patches.matrix.inputs, kLanes);
  Vector sum[kRows][kVectors];
  Clear(sum);
  const float* pairs = rounded + kLanes;
  patches.ForEachTap([&](int64_t /*offset*/, int64_t tap) HWY_ATTR __attribute__((always_inline)) {
    AddProducts(pairs, panel + (1 + tap * vectors * kPairs) * kVectors * kLanes, vectors, queue,
                sum);
  });
  Rescale(rounded, panel, sum);
  if (is_finite && FinishesInRegisters(plane)) {
    return FinishInRegisters(plane, patches.voxels, channels, sum);
  }
  FinishInMemory(plane, patches.voxels, patches.count, channels, sum);
}

template <int kRows>
HWY_NOINLINE void ConvolvePatches(Patches& patches, Range channels, const OutputPlane& plane,
                                  float* rounded, PrefetchQueue& queue,
                                  const std::function<void(int64_t)>& leave_out) {
  const bool is_finite = hn::AllTrue(kFloats, hn::IsFinite(RoundRows<kRows>(patches, rounded)));
  for (int64_t m = 0; !is_finite && m < patches.count; ++m) {
    if (!std::isfinite(rounded[m])) leave_out(std::exchange(patches.voxels[m], -1));
  }
  const int64_t vector_floats = VectorFloats(patches.matrix);
  for (int64_t first = channels.begin; first < channels.end; first += kPanelOutputs) {
    const Range outputs = {first, std::min(first + kPanelOutputs, channels.end)};
    (outputs.size() > kLanes
         ? ConvolvePanel<kRows, 2>
         : ConvolvePanel<kRows, 1>)(patches, rounded,
                                    patches.matrix.panels + first / kLanes * vector_floats, outputs,
                                    plane, is_finite, queue);
  }
}

// Asks for the inputs of `count` neighbours in a row.
HWY_INLINE void QueueInputs(const StencilRegion& region, const float* first, int64_t count,
                            int64_t channels, PrefetchQueue& queue) {
  const int64_t reach = (region.taps_per_row - 1) * region.input_tap_step;
  const int64_t begin = std::min<int64_t>(reach, 0);
  const int64_t end =
      (count - 1) * region.input_column_step + std::max<int64_t>(reach, 0) + channels;
  for (const TapRow& row : std::span(region.tap_rows, region.tap_row_count)) {
    queue.Add(first + row.input_offset + begin, first + row.input_offset + end);
  }
}

// Deals a region's voxels out in tiles, which run on from one row into the next.
class PatchWalker {
 public:
  PatchWalker(const StencilRegion& region, const float* input) : region_(region), input_(input) {}

  // Leaves no voxels once the region is done.
  HWY_INLINE void Take(Patches& patches, PrefetchQueue& queue) {
    int64_t count = 0;
    while (count < kInt16Rows && row_ < region_.rows) {
      const int64_t run = std::min(region_.columns - column_, kInt16Rows - count);
      const float* input =
          input_ + row_ * region_.input_row_step + column_ * region_.input_column_step;
      const int64_t voxel =
          region_.first_voxel + row_ * region_.voxel_row_step + column_ * region_.voxel_column_step;
      QueueInputs(region_, input, run, patches.matrix.inputs, queue);
      const int64_t input_step = region_.input_column_step;
      const int64_t voxel_step = region_.voxel_column_step;
      for (int64_t i = 0; i < run; i = Opaque(i + 1), ++count) {
        patches.inputs[count] = input + i * input_step;
        patches.voxels[count] = voxel + i * voxel_step;
      }
      if ((column_ += run) < region_.columns) continue;
      column_ = 0;
      ++row_;
    }
    patches.count = count;
    for (; count > 0 && count < kInt16Rows; ++count) {
      patches.inputs[count] = patches.inputs[0];
      patches.voxels[count] = patches.voxels[0];
    }
  }

 private:
  const StencilRegion& region_;
  const float* input_;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

void Convolve(const StencilRegion& region, const float* input, const Int16Matrix& matrix,
              Range channels, const OutputPlane& plane, std::byte* scratch,
              const std::function<void(int64_t)>& leave_out) {
  static constexpr std::array kByRows = {
      ConvolvePatches<kRowGranule>, ConvolvePatches<2 * kRowGranule>, ConvolvePatches<kInt16Rows>};
  const int64_t steps = region.tap_row_count * region.taps_per_row *
                        RoundUp(matrix.inputs, kLanes) * CeilDiv(channels.size(), kPanelOutputs);
  Patches both[] = {{region, matrix}, {region, matrix}};
  PrefetchQueue queue;
  PatchWalker walker(region, input);
  walker.Take(both[0], queue);
  queue.SpreadOver(steps * 3 / 4);
  // One tile's products fetch the next one's inputs.
  for (int now = 0; both[now].count > 0; now ^= 1) {
    queue.Clear();
    walker.Take(both[now ^ 1], queue);
    kByRows[(both[now].count - 1) / kRowGranule](
        both[now], channels, plane, reinterpret_cast<float*>(scratch), queue, leave_out);
  }
}

constexpr Int16Kernels kInt16Kernels = {kLanes, kInt16Rows, MultiplyPoints, Convolve};

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#else
namespace cuboid::HWY_NAMESPACE {
constexpr Int16Kernels kInt16Kernels = {};
}
#endif

namespace cuboid {

template <>
const Int16Kernels& Int16Kernels::Compiled<kCompiledIsa>() {
  return HWY_NAMESPACE::kInt16Kernels;
}

}  // namespace cuboid
