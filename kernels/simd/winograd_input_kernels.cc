// Winograd's input transform. A column is a tile's inputs at one position along the width. It is
// transformed along the height and the depth once, for all the tiles that overlap there.
#include <bit>

#include "kernels/simd/winograd_stages.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// A column is [d][h][vector]. It takes a whole cache line of channels, because a tile's rows often
// share a cache set and evict one another.
constexpr int64_t kColumnVectors = std::min(kLineFloats / kLanes, 4);
constexpr int64_t kCellFloats = kColumnVectors * kLanes;
constexpr int64_t kMaxRows = kMaxAxisPoints * kMaxAxisPoints;

// A row of padding points at zeros and has a mask that keeps it there.
struct InputRows {
  const float* starts[kMaxRows];
  int64_t masks[kMaxRows];
  float float_masks[kMaxRows];
  int64_t prefetch_distance;
  bool straddles_lines;
  // An InputNorm for the channels of a column.
  Vector scale[kColumnVectors];
  Vector shift[kColumnVectors];
  Vector slope;
};

template <TileAxis kAxis, bool kNormalises>
struct LoadAlongHeight {
  template <bool kPartial>
  static HWY_INLINE void Load(const InputRows& rows, const float* masks, const float* const* from,
                              int64_t channel, int64_t lanes, float* line) {
    Line x;
    CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) {
      x[h] = LoadLanes<kPartial>(from[h] + channel, lanes);
      if (kNormalises) {
        const Vector y =
            hn::MulAdd(x[h], rows.scale[channel / kLanes], rows.shift[channel / kLanes]);
        x[h] = hn::And(hn::Max(y, y * rows.slope), Splat(masks[h]));
      }
    }
    TransformInputLine<kAxis>(x);
    CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) {
      StoreVector(x[h], line + h * kCellFloats + channel);
    }
  }

  static void Run(const InputRows& rows, int depth, int64_t offset, int64_t channels,
                  float* column) {
    const int64_t ahead = rows.prefetch_distance;
    const bool straddles = rows.straddles_lines && channels > kLineFloats;
    for (int64_t d = 0; d < depth; ++d, column += kPoints<kAxis> * kCellFloats) {
      const float* masks = rows.float_masks + d * kPoints<kAxis>;
      const float* from[kPoints<kAxis>];
      CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) {
        const int64_t row = d * kPoints<kAxis> + h;
        from[h] = rows.starts[row] + (offset & rows.masks[row]);
        Prefetch(from[h], ahead);
        if (straddles) Prefetch(from[h], ahead + kLineFloats);
      }
      CUBOID_UNROLL for (int64_t c = 0; c < kCellFloats; c += kLanes) {
        if (channels - c >= kLanes) {
          Load<false>(rows, masks, from, c, kLanes, column);
        } else if (channels > c) {
          Load<true>(rows, masks, from, c, channels - c, column);
        }
      }
    }
  }
};

template <TileAxis kAxis>
using LoadPlainly = LoadAlongHeight<kAxis, false>;
template <TileAxis kAxis>
using LoadNormalised = LoadAlongHeight<kAxis, true>;

void SetNorm(const InputNorm& norm, Range channels, InputRows& rows) {
  rows.slope = Splat(norm.slope);
  for (int64_t v = 0; v < kColumnVectors && v * kLanes < channels.size(); ++v) {
    const int64_t first = channels.begin + v * kLanes;
    const int64_t lanes = std::min<int64_t>(kLanes, channels.end - first);
    rows.scale[v] = LoadFirst(norm.scale + first, lanes);
    rows.shift[v] = LoadFirst(norm.shift + first, lanes);
  }
}

template <TileAxis kAxis>
struct InputAlongDepth {
  static void Run(int height, int64_t vectors, float* column) {
    const int64_t step = height * kCellFloats;
    for (int h = 0; h < height; ++h) {
      for (int64_t v = 0; v < vectors; ++v) {
        float* line = column + h * kCellFloats + v * kLanes;
        Line x;
        CUBOID_UNROLL for (int d = 0; d < kPoints<kAxis>; ++d) x[d] = LoadVector(line + d * step);
        TransformInputLine<kAxis>(x);
        CUBOID_UNROLL for (int d = 0; d < kPoints<kAxis>; ++d) StoreVector(x[d], line + d * step);
      }
    }
  }
};

template <TileAxis kAxis>
struct InputAlongWidth {
  static void Run(const TileLayout& layout, const Slices& slices, float* const* tile_columns,
                  int64_t vector, float* points) {
    const float* columns[kPoints<kAxis>];
    CUBOID_UNROLL for (int w = 0; w < kPoints<kAxis>; ++w) columns[w] = tile_columns[w];
    const int depth = layout.depth;
    const int height = layout.height;
    int64_t cell = vector * kLanes;
    for (int d = 0; d < depth; ++d) {
      float* to = points + slices.offsets[d];
      for (int h = 0; h < height; ++h, cell += kCellFloats) {
        Line x;
        CUBOID_UNROLL for (int w = 0; w < kPoints<kAxis>; ++w) x[w] = LoadVector(columns[w] + cell);
        TransformInputLine<kAxis>(x);
        CUBOID_UNROLL for (int w = 0; w < kPoints<kAxis>; ++w, to += kLanes) StoreVector(x[w], to);
      }
    }
  }
};

}  // namespace

void TransformInput(const TileLayout& layout, const TileRun& run, Range channels, float* points,
                    int64_t vector_stride) {
  HWY_ALIGN static constexpr float kZeros[kCellFloats] = {};
  const int row_count = layout.depth * layout.height;
  InputRows rows;
  for (int i = 0; i < row_count; ++i) {
    rows.starts[i] = run.rows[i] ? run.rows[i] : kZeros;
    rows.masks[i] = run.rows[i] ? -1 : 0;
    rows.float_masks[i] = std::bit_cast<float>(static_cast<int32_t>(rows.masks[i]));
  }
  rows.prefetch_distance = 2 * run.column_step * run.voxel_stride;
  rows.straddles_lines = run.voxel_stride % kLineFloats != 0;
  const Slices slices(layout, vector_stride);
  const int width = layout.width;
  const int shared = static_cast<int>(std::max<int64_t>(width - run.advance, 0));
  const bool transforms_depth = SizesOf(layout.shape[0]).outputs > 1;
  const auto load = run.norm.scale ? PassFor<LoadNormalised>(layout.shape[1])
                                   : PassFor<LoadPlainly>(layout.shape[1]);
  const auto along_depth = PassFor<InputAlongDepth>(layout.shape[0]);
  const auto along_width = PassFor<InputAlongWidth>(layout.shape[2]);

  // A spare cell keeps the columns out of one another's cache sets.
  alignas(64) float storage[kMaxAxisPoints * (kMaxRows + 1) * kCellFloats];
  float* columns[kMaxAxisPoints];
  for (int w = 0; w < width; ++w) columns[w] = storage + kCellFloats * w * (row_count | 1);
  for (int64_t c = channels.begin; c < channels.end; c += kCellFloats) {
    const int64_t vectors = std::min(kColumnVectors, CeilDiv(channels.end - c, kLanes));
    if (run.norm.scale) SetNorm(run.norm, {c, channels.end}, rows);
    float* first_points = points + (c - channels.begin) / kLanes * vector_stride;
    for (int64_t tile = 0; tile < run.tiles; ++tile) {
      for (int w = tile == 0 ? 0 : shared; w < width; ++w) {
        const int64_t column = run.first_column + (tile * run.advance + w) * run.column_step;
        if (column < 0 || column >= run.width) {
          std::fill_n(columns[w], row_count * kCellFloats, 0.0F);
          continue;
        }
        load(rows, layout.depth, column * run.voxel_stride + c, channels.end - c, columns[w]);
        if (transforms_depth) along_depth(layout.height, vectors, columns[w]);
      }
      for (int64_t v = 0; v < vectors; ++v) {
        along_width(layout, slices, columns, v,
                    first_points + v * vector_stride + tile * kTileFloats);
      }
      for (int w = 0; w < shared; ++w) std::swap(columns[w], columns[width - shared + w]);
    }
  }
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
