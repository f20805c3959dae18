#include "kernels/ops/conv/winograd_products.h"

#include <algorithm>

#include "kernels/base/memory.h"

namespace cuboid {
namespace {

// Each vector of each tile lies in a page of its own, so a larger product outgrows the TLB. The
// last one takes what is left as well, if that would not fill a register tile.
constexpr int64_t kProductTiles = 24;

}  // namespace

PointProducts::PointProducts(const Machine& machine, const WinogradKernels& kernels,
                             const ConvProblem& problem, const TileShape& shape, Products products)
    : problem_(problem),
      shape_(shape),
      layout_(shape),
      products_(products),
      kernels_(kernels),
      int16_(products == Products::kInt16 ? &KernelsFor<Int16Kernels>(machine.isa) : nullptr),
      int16_filter_(problem, kernels.lanes, PointCount(shape), 1),
      width_transform_(AxisTransform(shape[2]).cast<float>()),
      point_weights_(int16_ ? int16_filter_.matrix_floats() : PointWeights(problem, kernels.lanes)),
      filter_bytes_(FilterBytes(problem, shape, products, kernels.lanes)) {}

std::string PointProducts::name() const {
  return int16_ ? " INT16" : products_ == Products::kCompactFp32 ? " compact" : "";
}

// Gathered rows lie in few pages, so a whole block can share one pass over the weights.
int64_t PointProducts::ProductTiles() const {
  return GathersRows(problem_, kernels_.lanes) ? kTeamBlockTiles : kProductTiles;
}

int64_t PointProducts::GatheredBytes() const {
  if (!GathersRows(problem_, kernels_.lanes)) return 0;
  const int64_t rows = ProductTiles() + kernels_.tile_rows;
  return RoundUp(rows * RoundUp(problem_.inputs, kernels_.lanes) * 4, kCacheLine);
}

int64_t PointProducts::ThreadScratchBytes() const {
  if (int16_) return 2 * int16_->RowBytes(CeilDiv(problem_.inputs, kernels_.lanes));
  if (products_ == Products::kFp32) return GatheredBytes();
  // MultiplyMixing makes the weights of up to two panels.
  return GatheredBytes() +
         RoundUp(RoundUp(problem_.inputs, 2) * 4 * kernels_.lanes * 4, kCacheLine);
}

void PointProducts::Pack(const Team& team, const float* filter, std::byte* packed) const {
  if (int16_) return TransformFilter(team, problem_, shape_, int16_filter_, filter, packed);
  TransformFilter(team, problem_, shape_, products_, kernels_.lanes, filter,
                  reinterpret_cast<float*>(packed));
}

const float* PointProducts::WeightsOf(const Work& work) const {
  return reinterpret_cast<const float*>(work.packed) +
         work.phase * PointCount(shape_) * point_weights_;
}

template <typename Visit>
void PointProducts::ForEachProduct(const Work& work, const Visit& visit) const {
  PointProduct product = {.vector_stride = work.input.vector_stride,
                          .inputs = problem_.inputs,
                          .outputs = problem_.outputs};
  if (GatheredBytes() > 0) product.gathered = reinterpret_cast<float*>(work.scratch);
  const int64_t tiles = work.input.tiles.size();
  const int64_t most_tiles = ProductTiles();
  const int64_t tile_floats = kTileSlots * kernels_.lanes;
  // Points follow one another up to the end of a bank.
  const int64_t bank_points = int64_t{layout_.bank_slices} * layout_.height * layout_.width;
  int64_t bank = work.points.begin / bank_points;
  int64_t slot = work.points.begin % bank_points;
  for (int64_t point = work.points.begin; point < work.points.end; ++point, ++slot) {
    if (slot == bank_points) {
      ++bank;
      slot = 0;
    }
    const int64_t offset = bank * tiles * tile_floats + slot * kernels_.lanes;
    const int64_t next = offset + kCacheLine / 4;
    for (int64_t first = 0; first < tiles; first += product.tiles) {
      const int64_t at = offset + first * tile_floats;
      product.input = work.input.points + at;
      product.output = work.output.points + at;
      const bool is_last = tiles - first < most_tiles + kernels_.tile_rows;
      product.tiles = is_last ? tiles - first : most_tiles;
      product.next_input = is_last ? next - at : most_tiles * tile_floats;
      if (product.gathered) kernels_.gather(product);
      visit(point, product);
    }
  }
}

void PointProducts::Multiply(const Work& work, PrefetchQueue& queue) const {
  const auto& [packed, input, output, phase, points, scratch] = work;
  queue.SpreadOver(points.size() * problem_.inputs *
                   std::max<int64_t>(CeilDiv(problem_.outputs, kernels_.lanes) / 2, 1) *
                   CeilDiv(input.tiles.size(), kernels_.tile_rows));
  if (int16_) {
    // Its tiles all fit one bank.
    const int64_t first = points.begin * kernels_.lanes;
    return int16_->multiply_points(
        {input.points + first, output.points + first, input.vector_stride, input.tiles.size(),
         points.size(), int16_filter_.Matrix(packed, points.begin), point_weights_},
        queue, scratch);
  }
  const float* weights = WeightsOf(work);
  ForEachProduct(work, [&](int64_t point, PointProduct& product) {
    product.weights = weights + point * point_weights_;
    kernels_.multiply(product, queue);
  });
}

void PointProducts::MultiplyFetchingWeights(const Work& work) const {
  if (products_ == Products::kCompactFp32) {
    return ForEachProduct(work, [&](int64_t point, const PointProduct& product) {
      MultiplyMixing(work, point, product);
    });
  }
  const float* weights = WeightsOf(work);
  // A point's weights are read once for each product, so the first needs them all soon.
  const int64_t lead_vectors = std::min<int64_t>(CeilDiv(problem_.outputs, kernels_.lanes), 4);
  const int64_t lead = int16_ || work.input.tiles.size() > ProductTiles()
                           ? point_weights_
                           : problem_.inputs * lead_vectors * kernels_.lanes;
  PrefetchQueue queue;
  queue.Add(weights + work.points.begin * point_weights_ + lead,
            weights + work.points.end * point_weights_);
  Multiply(work, queue);
}

WeightMix PointProducts::MixOf(const Work& work, int64_t point) const {
  const int64_t line = (work.phase * PointCount(shape_) + point) / layout_.width;
  const int64_t taps = width_transform_.cols();
  WeightMix mix;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const float factor = width_transform_(point % layout_.width, tap);
    if (factor == 0) continue;
    mix.factors[mix.terms] = factor;
    mix.weights[mix.terms++] =
        reinterpret_cast<const float*>(work.packed) + (line * taps + tap) * point_weights_;
  }
  return mix;
}

// A panel's weights are made just before their use, and never leave the first-level cache.
void PointProducts::MultiplyMixing(const Work& work, int64_t point, PointProduct product) const {
  const int64_t panel = 2 * kernels_.lanes;
  const int64_t panel_floats = panel * problem_.inputs;
  const int64_t panels = problem_.outputs / panel;
  const WeightMix mix = MixOf(work, point);
  const WeightMix next_mix = point + 1 < work.points.end ? MixOf(work, point + 1) : WeightMix{};
  const int64_t line_floats = width_transform_.cols() * point_weights_;
  const int64_t line_start = point - point % layout_.width;
  const bool has_next_line = line_start + layout_.width < work.points.end;
  const float* const next_line = MixOf(work, line_start).weights[0] + line_floats;
  auto* const mixed = reinterpret_cast<float*>(work.scratch + GatheredBytes());
  PrefetchQueue queue;
  for (int64_t index = 0; index < panels; ++index, product.output += 2 * product.vector_stride) {
    // The last takes a partial panel too.
    const bool is_last = index + 1 == panels;
    const Range floats = {index * panel_floats,
                          is_last ? point_weights_ : (index + 1) * panel_floats};
    product.outputs = is_last ? problem_.outputs - index * panel : panel;

    queue.Clear();
    const WeightMix& coming = is_last ? next_mix : mix;
    for (int term = 0; term < coming.terms; ++term) {
      const float* const first = coming.weights[term] + (is_last ? 0 : floats.end);
      queue.Add(first, first + panel_floats);
    }
    // The next line of points comes from memory, a little with each panel of this one.
    if (has_next_line) {
      const Range share =
          EvenPart(line_floats, layout_.width * panels, (point - line_start) * panels + index);
      queue.Add(next_line + share.begin, next_line + share.end);
    }
    queue.SpreadOver(problem_.inputs * CeilDiv(product.tiles, kernels_.tile_rows));

    const bool is_one_tap = mix.terms == 1 && mix.factors[0] == 1;
    if (!is_one_tap) kernels_.mix(mix, floats, mixed);
    product.weights = is_one_tap ? mix.weights[0] + floats.begin : mixed;
    kernels_.multiply(product, queue);
  }
}

}  // namespace cuboid
