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

// A column is a tile's inputs at one position along the width, as [d][h].
constexpr int64_t kColumnFloats = kMaxAxisPoints * kMaxAxisPoints * kLanes;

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
};

template <TileAxis kAxis, bool kPartial>
struct LoadAlongHeight {
  static void Run(const InputRows& rows, int depth, int64_t offset, int64_t lanes, float* column) {
    const int64_t ahead = rows.prefetch_distance;
    for (int64_t d = 0; d < depth; ++d) {
      Line x;
      CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) {
        const int64_t row = d * kMaxAxisPoints + h;
        const float* from = rows.starts[row] + (offset & rows.masks[row]);
        x[h] = LoadLanes<kPartial>(from, lanes);
        Prefetch(from, ahead);
      }
      TransformInputLine<kAxis>(x);
      CUBOID_UNROLL for (int h = 0; h < kPoints<kAxis>; ++h) {
        StoreVector(x[h], column + d * kStepH + h * kStepW);
      }
    }
  }
};
template <TileAxis kAxis>
using LoadWholeVectors = LoadAlongHeight<kAxis, false>;
template <TileAxis kAxis>
using LoadPartialVectors = LoadAlongHeight<kAxis, true>;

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
  static void Run(int depth, int height, float* const* tile_columns, float* points) {
    const float* columns[kPoints<kAxis>];
    std::copy_n(tile_columns, kPoints<kAxis>, columns);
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
  HWY_ALIGN static constexpr float kZeros[kLanes] = {};
  InputRows rows;
  for (size_t i = 0; i < run.rows.size(); ++i) {
    rows.starts[i] = run.rows[i] ? run.rows[i] : kZeros;
    rows.masks[i] = run.rows[i] ? -1 : 0;
  }
  rows.prefetch_distance = 2 * run.column_step * run.voxel_stride;
  const int depth = SizesOf(shape[0]).points;
  const int height = SizesOf(shape[1]).points;
  const int width = SizesOf(shape[2]).points;
  const int shared = static_cast<int>(std::max<int64_t>(width - run.advance, 0));
  const auto along_depth = PassFor<InputAlongDepth>(shape[0]);
  const auto along_width = PassFor<InputAlongWidth>(shape[2]);

  HWY_ALIGN float storage[kMaxAxisPoints][kColumnFloats];
  float* columns[kMaxAxisPoints];
  for (int w = 0; w < kMaxAxisPoints; ++w) columns[w] = storage[w];
  for (int64_t c = channels.begin; c < channels.end; c += kLanes, points += vector_stride) {
    const int64_t lanes = channels.end - c;
    const auto load = lanes < kLanes ? PassFor<LoadPartialVectors>(shape[1])
                                     : PassFor<LoadWholeVectors>(shape[1]);
    for (int64_t tile = 0; tile < run.tiles; ++tile) {
      for (int w = tile == 0 ? 0 : shared; w < width; ++w) {
        const int64_t column = run.first_column + (tile * run.advance + w) * run.column_step;
        if (column < 0 || column >= run.width) {
          std::fill_n(columns[w], depth * kStepH, 0.0F);
          continue;
        }
        load(rows, depth, column * run.voxel_stride + c, lanes, columns[w]);
        along_depth(height, columns[w]);
      }
      along_width(depth, height, columns, points + tile * kTileFloats);
      for (int w = 0; w < shared; ++w) std::swap(columns[w], columns[width - shared + w]);
    }
  }
}

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;

// Where the queue's next `lines` start, or `idle` if it is empty.
HWY_INLINE const float* TakeLines(PrefetchQueue& queue, int64_t lines, const float* idle) {
  if (queue.next == queue.size) return idle;
  PrefetchQueue::Span& span = queue.spans[queue.next];
  const float* first = span.begin;
  if (span.end - first > lines * kLineFloats) {
    span.begin += lines * kLineFloats;
  } else {
    ++queue.next;
  }
  return first;
}

// Some CPUs run a 512-bit operation as two halves, so a last vector that is half empty goes as one.
using HalfFloats = hn::CappedTag<float, kLanes == 16 ? 8 : kLanes>;

template <class Tag>
HWY_INLINE hn::Vec<Tag> Narrowed(Vector value) {
  if constexpr (hn::MaxLanes(Tag()) == kLanes) {
    return value;
  } else {
    return LowerHalf(Tag(), value);
  }
}

template <class Tag>
HWY_INLINE Vector Widened(hn::Vec<Tag> value) {
  if constexpr (hn::MaxLanes(Tag()) == kLanes) {
    return value;
  } else {
    return ZeroExtendVector(kFloats, value);
  }
}

// A register tile of one vector of the type LastTag, after a whole one if kPair.
template <int kRows, bool kPair, class LastTag>
HWY_NOINLINE void MultiplyTile(const PointProduct& product, const float* input,
                               const float* weights, float* output, PrefetchQueue& queue) {
  constexpr int64_t kWeightsAhead = 1024;
  constexpr int64_t kLast = kPair ? kLanes : 0;
  Vector first[kRows];
  hn::Vec<LastTag> last[kRows];
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
    first[m] = Zeros();
    last[m] = hn::Zero(LastTag());
  }
  for (int64_t left = product.inputs; left > 0; left -= kLanes, input += product.vector_stride) {
    CUBOID_UNROLL for (int m = 0; m < kRows; ++m)
        Prefetch(input + product.next_point, m * kTileFloats);
    const int64_t steps = std::min<int64_t>(left, kLanes);
    const float* wanted = TakeLines(queue, steps, weights);
    for (int64_t k = 0; k < steps; ++k, weights += kLast + kLanes) {
      Prefetch<2>(wanted, k * kLineFloats);
      Prefetch(weights, kWeightsAhead);
      if (kLast >= kLineFloats) Prefetch(weights, kWeightsAhead + kLast);
      const Vector first_weights = LoadVector(weights);
      const auto last_weights = hn::LoadU(LastTag(), weights + kLast);
      CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
        const Vector value = Splat(input[m * kTileFloats + k]);
        if (kPair) first[m] = hn::MulAdd(value, first_weights, first[m]);
        last[m] = hn::MulAdd(Narrowed<LastTag>(value), last_weights, last[m]);
      }
    }
  }
  float* last_output = output + (kPair ? product.vector_stride : 0);
  CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
    if (kPair) StoreVector(first[m], output + m * kTileFloats);
    StoreVector(Widened<LastTag>(last[m]), last_output + m * kTileFloats);
  }
}

template <bool kPair, class LastTag, int... kIndices>
constexpr auto TilesByRows(std::integer_sequence<int, kIndices...> /*indices*/) {
  return std::array{MultiplyTile<kIndices + 1, kPair, LastTag>...};
}

void Multiply(const PointProduct& product, PrefetchQueue& queue) {
  constexpr auto kRowCounts = std::make_integer_sequence<int, kTileRows>();
  static constexpr auto kSingle = TilesByRows<false, Floats>(kRowCounts);
  static constexpr auto kOneAndAHalf = TilesByRows<true, HalfFloats>(kRowCounts);
  static constexpr auto kDouble = TilesByRows<true, Floats>(kRowCounts);
  for (int64_t v = 0; v * kLanes < product.outputs; v += 2) {
    const int64_t channels = product.outputs - v * kLanes;
    const auto& by_rows = channels <= kLanes                ? kSingle
                          : channels <= kLanes + kLanes / 2 ? kOneAndAHalf
                                                            : kDouble;
    for (int64_t first = 0; first < product.tiles;) {
      // The last two register tiles share their rows evenly, since a short one runs slowly.
      const int64_t left = product.tiles - first;
      const int64_t rows = left <= kTileRows ? left : std::min<int64_t>(kTileRows, (left + 1) / 2);
      by_rows[rows - 1](product, product.input + first * kTileFloats,
                        product.weights + v * kLanes * product.inputs,
                        product.output + v * product.vector_stride + first * kTileFloats, queue);
      first += rows;
    }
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
