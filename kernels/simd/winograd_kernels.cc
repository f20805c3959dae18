#include "kernels/simd/finish.h"
#include "kernels/simd/winograd_transforms.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

// Distances in a tile, in floats.
constexpr int64_t kStepW = kLanes;
constexpr int64_t kStepH = kMaxAxisPoints * kStepW;
constexpr int64_t kStepD = kMaxAxisPoints * kStepH;
constexpr int64_t kTileFloats = kTileSlots * kLanes;

// A column is a tile's inputs at one position along the width, as [vector][d][h]. It takes a whole
// cache line of channels, because a tile's rows often share a cache set and evict one another.
constexpr int64_t kColumnFloats = kMaxAxisPoints * kMaxAxisPoints * kLanes;
constexpr int64_t kColumnVectors = std::min(kLineFloats / kLanes, 4);

// The function for `axis`, out of those that Pass gives for each kind of axis.
template <template <TileAxis> class Pass>
HWY_INLINE auto PassFor(TileAxis axis) {
  static constexpr std::array kPasses = {
      Pass<TileAxis::kOneTap>::Run, Pass<TileAxis::kThreeTaps>::Run,
      Pass<TileAxis::kF2x3>::Run,   Pass<TileAxis::kF4x3>::Run,
      Pass<TileAxis::kF2x5>::Run,   Pass<TileAxis::kF2x3Stride2>::Run};
  return kPasses[static_cast<size_t>(axis)];
}

// A row of padding points at zeros and has a mask that keeps it there.
struct InputRows {
  const float* starts[kMaxAxisPoints * kMaxAxisPoints];
  int64_t masks[kMaxAxisPoints * kMaxAxisPoints];
  int64_t prefetch_distance;
  bool straddles_lines;
};

template <TileAxis kAxis>
struct LoadAlongHeight {
  template <bool kPartial>
  static HWY_INLINE void Load(const float* const* from, int64_t channel, int64_t lanes,
                              float* line) {
    Line x;
    CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) {
      x[h] = LoadLanes<kPartial>(from[h] + channel, lanes);
    }
    TransformInputLine<kAxis>(x);
    CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) StoreVector(x[h], line + h * kStepW);
  }

  static void Run(const InputRows& rows, int depth, int64_t offset, int64_t channels,
                  float* column) {
    const int64_t ahead = rows.prefetch_distance;
    const bool straddles = rows.straddles_lines && channels > kLineFloats;
    for (int64_t d = 0; d < depth; ++d) {
      const float* from[kPoints<kAxis>];
      CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) {
        const int64_t row = d * kMaxAxisPoints + h;
        from[h] = rows.starts[row] + (offset & rows.masks[row]);
        Prefetch(from[h], ahead);
        if (straddles) Prefetch(from[h], ahead + kLineFloats);
      }
      CUBOID_UNROLL for (int64_t v = 0; v < kColumnVectors; ++v) {
        const int64_t lanes = channels - v * kLanes;
        float* line = column + v * kColumnFloats + d * kStepH;
        if (lanes >= kLanes) {
          Load<false>(from, v * kLanes, lanes, line);
        } else if (lanes > 0) {
          Load<true>(from, v * kLanes, lanes, line);
        }
      }
    }
  }
};

template <TileAxis kAxis>
struct InputAlongDepth {
  static void Run(int height, float* column) {
    if (kAxis == TileAxis::kOneTap || kAxis == TileAxis::kThreeTaps) return;
    for (int h = 0; h < height; ++h, column += kStepW) {
      Line x;
      CUBOID_UNROLL for (int d = 0; d < kPoints<kAxis>; ++d) {
        x[d] = LoadVector(column + d * kStepH);
      }
      TransformInputLine<kAxis>(x);
      CUBOID_UNROLL for (int d = 0; d < kPoints<kAxis>; ++d) {
        StoreVector(x[d], column + d * kStepH);
      }
    }
  }
};

template <TileAxis kAxis>
struct InputAlongWidth {
  static void Run(int depth, int height, float* const* tile_columns, int64_t vector,
                  float* points) {
    const float* columns[kPoints<kAxis>];
    CUBOID_UNROLL for (int w = 0; w < kPoints<kAxis>; ++w) {
      columns[w] = tile_columns[w] + vector * kColumnFloats;
    }
    for (int64_t d = 0; d < depth; ++d) {
      for (int64_t h = 0; h < height; ++h) {
        const int64_t line = (d * kMaxAxisPoints + h) * kLanes;
        Line x;
        CUBOID_UNROLL for (int w = 0; w < kPoints<kAxis>; ++w) {
          x[w] = LoadVector(columns[w] + line);
        }
        TransformInputLine<kAxis>(x);
        CUBOID_UNROLL for (int w = 0; w < kPoints<kAxis>; ++w) {
          StoreVector(x[w], points + line * kMaxAxisPoints + w * kStepW);
        }
      }
    }
  }
};

void TransformInput(const TileShape& shape, const TileRun& run, Range channels, float* points,
                    int64_t vector_stride) {
  HWY_ALIGN static constexpr float kZeros[kColumnVectors * kLanes] = {};
  InputRows rows;
  for (size_t i = 0; i < run.rows.size(); ++i) {
    rows.starts[i] = run.rows[i] ? run.rows[i] : kZeros;
    rows.masks[i] = run.rows[i] ? -1 : 0;
  }
  rows.prefetch_distance = 2 * run.column_step * run.voxel_stride;
  rows.straddles_lines = run.voxel_stride % kLineFloats != 0;
  const int depth = SizesOf(shape[0]).points;
  const int height = SizesOf(shape[1]).points;
  const int width = SizesOf(shape[2]).points;
  const int shared = static_cast<int>(std::max<int64_t>(width - run.advance, 0));
  const auto load = PassFor<LoadAlongHeight>(shape[1]);
  const auto along_depth = PassFor<InputAlongDepth>(shape[0]);
  const auto along_width = PassFor<InputAlongWidth>(shape[2]);

  HWY_ALIGN float storage[kMaxAxisPoints][kColumnVectors * kColumnFloats];
  float* columns[kMaxAxisPoints];
  for (int w = 0; w < kMaxAxisPoints; ++w) columns[w] = storage[w];
  for (int64_t c = channels.begin; c < channels.end; c += kColumnVectors * kLanes) {
    const int64_t vectors = std::min(kColumnVectors, CeilDiv(channels.end - c, kLanes));
    float* first_points = points + (c - channels.begin) / kLanes * vector_stride;
    for (int64_t tile = 0; tile < run.tiles; ++tile) {
      for (int w = tile == 0 ? 0 : shared; w < width; ++w) {
        const int64_t column = run.first_column + (tile * run.advance + w) * run.column_step;
        const bool is_padding = column < 0 || column >= run.width;
        if (!is_padding)
          load(rows, depth, column * run.voxel_stride + c, channels.end - c, columns[w]);
        for (int64_t v = 0; v < vectors; ++v) {
          if (is_padding) {
            std::fill_n(columns[w] + v * kColumnFloats, depth * kStepH, 0.0F);
          } else {
            along_depth(height, columns[w] + v * kColumnFloats);
          }
        }
      }
      for (int64_t v = 0; v < vectors; ++v) {
        along_width(depth, height, columns, v,
                    first_points + v * vector_stride + tile * kTileFloats);
      }
      for (int w = 0; w < shared; ++w) std::swap(columns[w], columns[width - shared + w]);
    }
  }
}

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;

// Where the floats for the next `steps` start, or `idle` if the queue is empty.
HWY_INLINE const float* Take(PrefetchQueue& queue, int64_t steps, const float* idle) {
  if (queue.next == queue.size) return idle;
  PrefetchQueue::Span& span = queue.spans[queue.next];
  const float* first = span.begin;
  if (span.end - first > steps * queue.pace) {
    span.begin += steps * queue.pace;
  } else {
    ++queue.next;
  }
  return first;
}

// Multiplies `tiles`, kRows at a time, for the outputs from `vector` on. Each of the kVectors sums
// of a tile takes kFold inputs at once.
template <int kRows, int kVectors, int kFold>
HWY_NOINLINE void MultiplyTiles(const PointProduct& product, Range tiles, int64_t vector,
                                PrefetchQueue& queue) {
  constexpr int64_t kWeightsAhead = 1024;
  // Unless it is folded, a third vector has a panel of its own.
  constexpr int kTogether = kFold == 1 ? std::min(kVectors, 2) : kVectors;
  const int64_t inputs = product.inputs;
  const int64_t vector_stride = product.vector_stride;
  const int64_t pace = queue.pace;
  // The first panel fetches the next input. The others find this one in the second-level cache.
  const int64_t ahead = vector == 0 ? product.next_input : vector_stride;
  for (int64_t tile = tiles.begin; tile < tiles.end; tile += kRows) {
    const float* input = product.input + tile * kTileFloats;
    const float* weights = product.weights + vector * kLanes * inputs;
    const float* third_weights = weights + (kVectors > kTogether ? inputs * 2 * kLanes : 0);
    Vector sum[kRows][kVectors];
    Clear(sum);
    for (int64_t left = inputs; left > 0; left -= kLanes, input += vector_stride) {
      const int64_t next = Opaque(ahead);
      CUBOID_UNROLL for (int m = 0; m < kRows; ++m) Prefetch(input, next + m * kTileFloats);
      const int64_t steps = Opaque(std::min<int64_t>(left, kLanes));
      const float* wanted = Take(queue, steps, weights);
      int64_t k = 0;
      do {
        CUBOID_UNROLL for (int i = 0; i < kFold; ++i) Prefetch<2>(wanted, (k + i) * pace);
        CUBOID_UNROLL for (int i = 0; i < kTogether * kLanes; i += kLineFloats)
            Prefetch(weights, kWeightsAhead + i);
        Vector w[kVectors];
        CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          w[v] = LoadVector(v < kTogether ? weights + v * kLanes : third_weights);
        }
        CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
          const Vector value = LoadInputs<kFold>(input + m * kTileFloats + k);
          CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
            sum[m][v] = hn::MulAdd(value, w[v], sum[m][v]);
          }
        }
        weights += int64_t{kTogether} * kLanes;
        if (kVectors > kTogether) third_weights += kLanes;
      } while ((k += kFold) < steps);
    }
    float* output = product.output + vector * vector_stride + tile * kTileFloats;
    CUBOID_UNROLL for (int v = 0; v < kVectors; v += kFold, output += vector_stride) {
      CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
        StoreVector(Unfolded<kFold>(sum[m], v), output + m * kTileFloats);
      }
    }
  }
}

template <int kVectors, int kFold, int... kIndices>
constexpr auto TilesByRows(std::integer_sequence<int, kIndices...> /*indices*/) {
  return std::array{MultiplyTiles<kIndices + 1, kVectors, kFold>...};
}

// Takes all the tiles through some outputs, from `vector` on.
template <int kVectors, int kFold>
HWY_INLINE void MultiplyPanel(const PointProduct& product, int64_t vector, PrefetchQueue& queue) {
  constexpr int kRows = kVectors == 3 ? kTileRows * 2 / 3 : kTileRows;
  static constexpr auto kByRows =
      TilesByRows<kVectors, kFold>(std::make_integer_sequence<int, kRows>());
  // The last two register tiles share their rows evenly, since a short one runs slowly.
  const int64_t count = product.tiles;
  int64_t done = count % kRows == 0 ? count : std::max<int64_t>(count / kRows - 1, 0) * kRows;
  if (done > 0) kByRows.back()(product, {0, done}, vector, queue);
  while (done < count) {
    const int64_t rows = count - done <= kRows ? count - done : (count - done + 1) / 2;
    kByRows[rows - 1](product, {done, done + rows}, vector, queue);
    done += rows;
  }
}

void Multiply(const PointProduct& product, PrefetchQueue& queue) {
  for (int64_t v = 0; v * kLanes < product.outputs; v += 2) {
    const int64_t channels = product.outputs - v * kLanes;
    if constexpr (FoldsLastPanel(kLanes)) {
      const int64_t halves = CeilDiv(channels, kLanes / 2);
      if (halves == 1) return MultiplyPanel<1, 2>(product, v, queue);
      if (halves == 2) return MultiplyPanel<2, 2>(product, v, queue);
      if (halves == 3) return MultiplyPanel<3, 2>(product, v, queue);
    } else {
      if (channels <= kLanes) return MultiplyPanel<1, 1>(product, v, queue);
    }
    // Six rows of one vector are too few sums to hide the latency of each, so it joins a pair.
    if constexpr (kRegisters == 16) {
      if (CeilDiv(channels, kLanes) == 3) return MultiplyPanel<3, 1>(product, v, queue);
    }
    MultiplyPanel<2, 1>(product, v, queue);
  }
}

// Results wait for Finish as [d][h][w][kResultVectors], with only the tile's own rows and columns.
constexpr int64_t kResultVectors = 2;
constexpr int64_t kResultFloats = kResultVectors * kLanes;
constexpr int64_t kResultPlaneFloats = kMaxAxisOutputs * kMaxAxisOutputs * kResultFloats;

// Transforms `outer` by `inner` lines in place.
template <TileAxis kAxis, int64_t kOuterStep, int64_t kInnerStep, int64_t kStep>
struct OutputInPlace {
  static void Run(int outer, int inner, float* points) {
    if (kAxis == TileAxis::kOneTap) return;
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t j = 0; j < inner; ++j) {
        float* line = points + i * kOuterStep + j * kInnerStep;
        Line x;
        CUBOID_UNROLL for (int p = 0; p < kPoints<kAxis>; ++p) {
          x[p] = LoadVector(line + p * kStep);
        }
        TransformOutputLine<kAxis>(x);
        CUBOID_UNROLL for (int p = 0; p < kOutputs<kAxis>; ++p) {
          StoreVector(x[p], line + p * kStep);
        }
      }
    }
  }
};
template <TileAxis kAxis>
using OutputAlongWidth = OutputInPlace<kAxis, kStepD, kStepH, kStepW>;
template <TileAxis kAxis>
using OutputAlongHeight = OutputInPlace<kAxis, kStepD, kStepW, kStepH>;

template <TileAxis kAxis>
struct OutputAlongDepth {
  // Returns whether the results are finite.
  static bool Run(int height, int width, const float* points, float* results) {
    Vector poison = Zeros();
    for (int64_t h = 0; h < height; ++h) {
      for (int64_t w = 0; w < width; ++w, results += kResultFloats) {
        Line x;
        CUBOID_UNROLL for (int d = 0; d < kPoints<kAxis>; ++d) {
          x[d] = LoadVector(points + d * kStepD + h * kStepH + w * kStepW);
        }
        TransformOutputLine<kAxis>(x);
        CUBOID_UNROLL for (int d = 0; d < kOutputs<kAxis>; ++d) {
          StoreVector(x[d], results + d * kResultPlaneFloats);
        }
        poison += Poison<kAxis>(x);
      }
    }
    return !IsPoisoned(poison);
  }
};

bool TransformOutput(const TileShape& shape, float* points, int64_t vector_stride, int64_t channels,
                     const TileTarget& target) {
  const TileAxisSizes depth = SizesOf(shape[0]);
  const TileAxisSizes height = SizesOf(shape[1]);
  const TileAxisSizes width = SizesOf(shape[2]);
  HWY_ALIGN float results[kMaxAxisOutputs * kResultPlaneFloats];
  for (int64_t first = 0; first < channels; first += kResultFloats) {
    const int64_t count = std::min(kResultFloats, channels - first);
    for (int64_t c = 0; c < count; c += kLanes, points += vector_stride) {
      PassFor<OutputAlongWidth>(shape[2])(depth.points, height.points, points);
      PassFor<OutputAlongHeight>(shape[1])(depth.points, width.outputs, points);
      if (!PassFor<OutputAlongDepth>(shape[0])(height.outputs, width.outputs, points,
                                               results + c)) {
        return false;
      }
    }
    for (int64_t d = 0; d < target.plane_count; ++d) {
      Finish(target.planes[d], {{results + d * kResultPlaneFloats, kResultFloats},
                                int64_t{height.outputs} * width.outputs,
                                target.voxels.data(),
                                0,
                                first,
                                count});
    }
  }
  return true;
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const WinogradKernels& WinogradKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr WinogradKernels kKernels = {kLanes, kTileRows, TransformInput, Multiply,
                                               TransformOutput};
  return kKernels;
}

}  // namespace cuboid
