// Winograd's output transform: in place along the depth and the height, and then along the width
// into registers, where each row of the tile gets its epilogue.
#include "kernels/simd/running_moments.h"
#include "kernels/simd/tile_epilogue.h"
#include "kernels/simd/winograd_stages.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// Transforms `lines` neighbouring lines, whose points lie at `offsets`.
template <TileAxis kAxis>
struct OutputInPlace {
  static void Run(int lines, const int64_t* offsets, float* first) {
    float* at[kPoints<kAxis>];
    CUBOID_UNROLL for (int p = 0; p < kPoints<kAxis>; ++p) at[p] = first + offsets[p];
    for (int64_t i = 0; i < int64_t{lines} * kLanes; i += kLanes) {
      Line x;
      CUBOID_UNROLL for (int p = 0; p < kPoints<kAxis>; ++p) x[p] = LoadVector(at[p] + i);
      TransformOutputLine<kAxis>(x);
      CUBOID_UNROLL for (int p = 0; p < kOutputs<kAxis>; ++p) StoreVector(x[p], at[p] + i);
    }
  }
};

// Moves the columns that are in the output to the front. The others become copies of the first.
template <int kColumns, int kVectors>
HWY_INLINE void KeepColumns(Range columns, int64_t (&voxels)[kColumns],
                            Vector (&sum)[kColumns][kVectors]) {
  const auto copy = [&](int from, int to) HWY_ATTR {
    voxels[to] = voxels[from];
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[to][v] = sum[from][v];
  };
  CUBOID_UNROLL for (int w = 1; w < kColumns; ++w) {
    if (columns.begin > 0) copy(w, w - 1);
  }
  CUBOID_UNROLL for (int w = 1; w < kColumns; ++w) {
    if (w >= columns.size()) copy(0, w);
  }
}

// The rows of one slice, for kVectors vectors of channels. Returns whether the results are finite.
template <TileAxis kAxis, int kVectors>
struct FinishRows {
  static bool Run(const float* points, int64_t vector_stride, Range channels,
                  const TileTarget& target, std::span<const TileTarget::Row> rows,
                  RunningMoments& moments) {
    constexpr int kColumns = kOutputs<kAxis>;
    Vector poison = Zeros();
    for (size_t h = 0; h < rows.size(); ++h, points += int64_t{kPoints<kAxis>} * kLanes) {
      const TileTarget::Row& row = rows[h];
      if (!row.plane) continue;
      Vector sum[kColumns][kVectors];
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
        Line x;
        CUBOID_UNROLL for (int64_t w = 0; w < kPoints<kAxis>; ++w) {
          x[w] = LoadVector(points + v * vector_stride + w * kLanes);
        }
        TransformOutputLine<kAxis>(x);
        CUBOID_UNROLL for (int w = 0; w < kColumns; ++w) sum[w][v] = x[w];
        // Every point reaches the first output or the last.
        poison = hn::MulAdd(x[0] + x[kColumns - 1], Zeros(), poison);
      }
      int64_t voxels[kColumns];
      CUBOID_UNROLL for (int w = 0; w < kColumns; ++w) {
        voxels[w] = row.first_voxel + target.first_column + w * target.column_step;
      }
      const int64_t count = target.columns.size();
      if (count < kColumns) KeepColumns(target.columns, voxels, sum);
      if (!FinishesInRegisters(*row.plane)) {
        FinishInMemory(*row.plane, voxels, count, channels, sum);
        continue;
      }
      FinishInRegisters(*row.plane, voxels, channels, sum);
      if (target.moments.sums) moments.Add(sum, count);
    }
    return !IsPoisoned(poison);
  }
};

// Two vectors make a cache line or more, as streaming stores need.
template <TileAxis kAxis>
using FinishPairs = FinishRows<kAxis, 2>;
template <TileAxis kAxis>
using FinishSingles = FinishRows<kAxis, 1>;

}  // namespace

bool TransformOutput(const TileLayout& layout, float* points, int64_t vector_stride,
                     int64_t channels, const TileTarget& target) {
  const Slices slices(layout, vector_stride);
  int64_t row_offsets[kMaxAxisPoints];
  for (int64_t h = 0; h < kMaxAxisPoints; ++h) row_offsets[h] = h * layout.width * kLanes;
  const auto along_depth = PassFor<OutputInPlace>(layout.shape[0]);
  const auto along_height = PassFor<OutputInPlace>(layout.shape[1]);
  const size_t depth = SizesOf(layout.shape[0]).outputs;
  const size_t height = SizesOf(layout.shape[1]).outputs;
  constexpr int64_t kPair = int64_t{2} * kLanes;
  bool is_finite = true;
  for (int64_t first = 0; first < channels; first += kPair, points += 2 * vector_stride) {
    const Range pair = {first, std::min(first + kPair, channels)};
    const int64_t vectors = CeilDiv(pair.size(), kLanes);
    const auto finish = vectors == 2 ? PassFor<FinishPairs>(layout.shape[2])
                                     : PassFor<FinishSingles>(layout.shape[2]);
    for (int64_t v = 0; v < vectors && layout.depth > 1; ++v) {
      along_depth(layout.height * layout.width, slices.offsets, points + v * vector_stride);
    }
    RunningMoments moments;
    for (size_t d = 0; d < depth; ++d) {
      float* slice = points + slices.offsets[d];
      for (int64_t v = 0; v < vectors && layout.height > 1; ++v) {
        along_height(layout.width, row_offsets, slice + v * vector_stride);
      }
      is_finite &=
          finish(slice, vector_stride, pair, target, {&target.rows[d * height], height}, moments);
    }
    moments.AddTo(target.moments, pair);
  }
  return is_finite;
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
