#include "kernels/ops/conv/winograd.h"

#include <algorithm>

#include "kernels/base/text.h"
#include "kernels/ops/conv/spare_direct.h"
#include "kernels/ops/conv/tapwise.h"
#include "kernels/ops/conv/winograd_choice.h"
#include "kernels/ops/conv/winograd_filter.h"
#include "kernels/ops/conv/winograd_tiles.h"
#include "kernels/ops/loops/output_plane.h"

namespace cuboid {
namespace {

// The most tiles that a whole team takes through the stages together.
constexpr int64_t kTeamBlockTiles = 96;
// Each vector of each tile lies in a page of its own, so a larger product outgrows the TLB. The
// last one takes what is left as well, if that would not fill a register tile.
constexpr int64_t kProductTiles = 24;

// The transforms are bound by the bytes that they move, and a half-empty vector takes as many as a
// full one.
Isa IsaFor(const Machine& machine, const ConvProblem& problem, Products products) {
  if (products == Products::kInt16) return machine.isa;
  const bool fills_half = 2 * std::max(problem.inputs, problem.outputs) <=
                          KernelsFor<WinogradKernels>(machine.isa).lanes;
  return machine.isa == Isa::kAvx512 && fills_half ? Isa::kAvx2 : machine.isa;
}

class WinogradConv : public Operator {
 public:
  WinogradConv(const Machine& machine, const ConvProblem& problem, const TileShape& shape,
               Products products)
      : Operator(problem.Output()),
        machine_(machine),
        problem_(problem),
        shape_(shape),
        layout_(shape),
        kernels_(KernelsFor<WinogradKernels>(IsaFor(machine, problem, products))),
        int16_(products == Products::kInt16 ? &KernelsFor<Int16Kernels>(machine.isa) : nullptr),
        int16_filter_(problem, kernels_.lanes, PointCount(shape), 1),
        depth_(problem.geometry.axes[0], shape[0]),
        height_(problem.geometry.axes[1], shape[1]),
        width_(problem.geometry.axes[2], shape[2]),
        input_vectors_(CeilDiv(problem.inputs, kernels_.lanes)),
        output_vectors_(CeilDiv(problem.outputs, kernels_.lanes)),
        tile_floats_(kTileSlots * kernels_.lanes),
        point_weights_(int16_ ? int16_filter_.matrix_floats()
                              : PointWeights(problem, kernels_.lanes)),
        filter_bytes_(int16_
                          ? int16_filter_.bytes()
                          : RoundUp(CheckedMul(point_weights_, PointCount(shape) * 4), kCacheLine)),
        spare_(machine, problem, filter_bytes_),
        layer_tiles_(height_.count() * width_.count()),
        all_tiles_(layer_tiles_ * depth_.count() * problem.geometry.batch),
        thread_block_(std::min(ThreadBlockTiles(), all_tiles_)),
        plane_cycles_(WinogradCost(machine, problem, shape, products) /
                      static_cast<double>(depth_.axis().output)) {}

  std::string algorithm() const override {
    return StrCat("Winograd ", depth_.outputs(), "x", height_.outputs(), "x", width_.outputs(),
                  int16_ ? " INT16" : "", problem_.input_slope ? " normalising" : "");
  }

  bool TakesVoxelStrides() const override { return true; }

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    const int64_t granule = depth_.outputs() == 1 ? 1 : depth_.group();
    // Every slab reads the whole filter, so it should have the tiles to be worth that.
    const int64_t worthwhile = CeilDiv(kTeamBlockTiles, layer_tiles_) * depth_.outputs();
    const int64_t end = SlabEndWithinStep(begin, std::max(wanted, worthwhile), plane_cycles_);
    return SlabEndOnGranule(begin, end, granule);
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    return spare_.op()->InputPlanes(input, planes);
  }

  int64_t Portions(Range planes) const override {
    const int64_t tiles = FirstTileOf(planes.end) - FirstTileOf(planes.begin);
    return std::min(PortionsFor(plane_cycles_ * static_cast<double>(planes.size())),
                    CeilDiv(tiles, kTeamBlockTiles));
  }

  double cost() const override { return plane_cycles_ * static_cast<double>(depth_.axis().output); }

  OperatorPtr Leaner(Saving saving) const override {
    const std::optional<WinogradChoice> choice =
        saving == Saving::kPlanes
            ? ChooseTile(machine_, problem_, depth_.outputs() - 1)
            : ChooseTile(machine_, problem_, depth_.outputs(), PointCount(shape_) - 1);
    if (problem_.input_slope && !choice) return nullptr;
    OperatorPtr direct =
        TapwiseCost(machine_, problem_) ? PlanTapwise(machine_, problem_) : spare_.op();
    if (!problem_.input_slope && (!choice || choice->cost > direct->cost())) return direct;
    return PlanWinograd(machine_, problem_, choice->shape, choice->products);
  }

  int64_t ScratchBytes(int threads) const override {
    const int64_t team_tiles = std::min({kTeamBlockTiles, all_tiles_, MostTeamTiles(threads)});
    const int64_t team_vectors = HasRoomForOutput() ? std::max(input_vectors_, output_vectors_)
                                                    : input_vectors_ + output_vectors_;
    return threads * PrivateBytes() +
           std::max(FilterIsHuge() ? 0 : threads * ThreadBlockBytes(),
                    RoundUp(team_vectors * VectorStride(team_tiles) * 4, kCacheLine));
  }

  std::optional<Packing> packing() const override {
    return spare_.PackingAfter(StrCat("winograd ", static_cast<int>(shape_[0]),
                                      static_cast<int>(shape_[1]), static_cast<int>(shape_[2]),
                                      int16_ ? " int16" : ""));
  }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    const auto* filter = reinterpret_cast<const float*>(weights);
    if (int16_) {
      TransformFilter(team, problem_, shape_, int16_filter_, filter, packed);
    } else {
      TransformFilter(team, problem_, shape_, kernels_.lanes, filter,
                      reinterpret_cast<float*>(packed));
    }
    spare_.Reset(packed);
  }

  void Run(const RunArguments& arguments) const override {
    const int64_t first = FirstTileOf(arguments.planes.begin);
    const Range share =
        EvenPart(FirstTileOf(arguments.planes.end) - first, arguments.portions, arguments.portion);
    const Range tiles = {first + share.begin, first + share.end};
    std::byte* buffer = arguments.scratch + arguments.team.threads * PrivateBytes();
    // Both ways do the same arithmetic, so the choice may depend on the team.
    if (tiles.size() <= MostTeamTiles(arguments.team.threads)) {
      RunAsTeam(arguments, tiles, reinterpret_cast<float*>(buffer));
    } else {
      RunByThread(arguments, tiles, buffer);
    }
  }

 private:
  // Tiles in memory: `points` is slot 0 of the first one.
  struct Block {
    Range tiles;
    float* points;
    int64_t vector_stride;
  };

  // Tiles that follow one another along one lattice of the width.
  struct Row {
    int64_t entry;
    Axes3 start;
    int64_t tiles;
    int64_t first_tile;
  };

  int64_t VectorStride(int64_t tiles) const { return layout_.banks * tiles * tile_floats_; }

  // Whether a team's products fit in the second half of their inputs' slots.
  bool HasRoomForOutput() const { return PointCount(shape_) <= kTileSlots / 2; }

  bool GathersRows() const { return input_vectors_ >= 16 && output_vectors_ >= 12; }

  // Gathered rows lie in few pages, so a whole block can share one pass over the weights.
  int64_t ProductTiles() const { return GathersRows() ? kTeamBlockTiles : kProductTiles; }

  // The scratch that starts with this much for each thread, for gathered rows or for spare_.
  int64_t PrivateBytes() const {
    const int64_t rows = GathersRows() ? ProductTiles() + kernels_.tile_rows : 0;
    return std::max(int16_ ? 2 * int16_->RowBytes(input_vectors_)
                           : RoundUp(rows * input_vectors_ * kernels_.lanes * 4, kCacheLine),
                    spare_.op()->ScratchBytes(1));
  }

  bool FilterIsHuge() const { return filter_bytes_ > machine_.l3_bytes / 2; }

  // A slab with more tiles than this is dealt out to the threads.
  int64_t MostTeamTiles(int threads) const {
    return FilterIsHuge() ? all_tiles_ : threads * int64_t{kernels_.tile_rows} / 2 - 1;
  }

  int64_t ThreadBlockTiles() const {
    const int64_t tile_bytes =
        std::max(input_vectors_, output_vectors_) * PointCount(shape_) * kernels_.lanes * 4;
    // A larger block reads the filter less often, but should leave room for it in the cache.
    const int64_t room = std::min(machine_.l2_bytes * 2 / 3, int64_t{384} << 10);
    const bool large = 24 * tile_bytes <= room || filter_bytes_ > 4 * machine_.l2_bytes;
    return large ? 24 : 12;
  }

  int64_t ThreadBlockBytes() const {
    return RoundUp(std::max(input_vectors_, output_vectors_) * VectorStride(thread_block_) * 4,
                   kCacheLine);
  }

  // For a plane at which a slab starts or ends.
  int64_t FirstTileOf(int64_t plane) const {
    const int64_t depth = depth_.axis().output;
    return (plane / depth * depth_.count() + plane % depth / depth_.outputs()) * layer_tiles_;
  }

  // Each thread takes blocks of its own through all three stages. Products overwrite the slot
  // before their input, so the input starts one slot in.
  void RunByThread(const RunArguments& arguments, Range tiles, std::byte* buffers) const {
    const int64_t blocks = RoundUp(CeilDiv(tiles.size(), thread_block_), arguments.team.threads);
    ParallelFor(arguments.team, blocks, [&](int64_t task, int thread) {
      const Range part = EvenPart(tiles.size(), blocks, task);
      const Block output = {{tiles.begin + part.begin, tiles.begin + part.end},
                            reinterpret_cast<float*>(buffers + thread * ThreadBlockBytes()),
                            VectorStride(part.size())};
      const Block input = {output.tiles, output.points + kernels_.lanes, output.vector_stride};
      TransformInput(arguments, input, input.tiles, {0, problem_.inputs});
      PrefetchQueue queue;
      QueueOutput(arguments, output, queue);
      QueueInput(arguments, {output.tiles.end, std::min(output.tiles.end + part.size(), tiles.end)},
                 queue);
      Multiply(arguments, input, output, {0, PointCount(shape_)}, queue, thread);
      TransformOutput(arguments, output, output.tiles, thread);
    });
  }

  // The team shares each stage of one large block, so that the filter is read once between them,
  // and a few tiles are enough work for many threads.
  void RunAsTeam(const RunArguments& arguments, Range tiles, float* buffer) const {
    const int64_t blocks = CeilDiv(tiles.size(), kTeamBlockTiles);
    for (int64_t index = 0; index < blocks; ++index) {
      const Range part = EvenPart(tiles.size(), blocks, index);
      const Block input = {
          {tiles.begin + part.begin, tiles.begin + part.end}, buffer, VectorStride(part.size())};
      const int64_t apart = HasRoomForOutput() ? kTileSlots / 2 * kernels_.lanes
                                               : input_vectors_ * input.vector_stride;
      const Block output = {input.tiles, buffer + apart, input.vector_stride};
      constexpr int64_t kTaskChannels = 32;
      const int64_t pieces = CeilDiv(part.size(), kernels_.tile_rows);
      ParallelFor(arguments.team, pieces * CeilDiv(problem_.inputs, kTaskChannels),
                  [&](int64_t task, int) {
                    const int64_t first = input.tiles.begin + task % pieces * kernels_.tile_rows;
                    const int64_t channel = task / pieces * kTaskChannels;
                    TransformInput(arguments, input,
                                   {first, std::min(first + kernels_.tile_rows, input.tiles.end)},
                                   {channel, std::min(channel + kTaskChannels, problem_.inputs)});
                  });
      // Neighbouring points share cache lines, and each fetches the next one's weights.
      const int64_t points = PointCount(shape_);
      const int64_t runs = std::min(points, int64_t{arguments.team.threads} * 4);
      ParallelFor(arguments.team, runs, [&](int64_t task, int thread) {
        const Range run = EvenPart(points, runs, task);
        const auto* weights = reinterpret_cast<const float*>(arguments.packed_weights);
        PrefetchQueue queue;
        // A point's weights are read once for each product, so the first needs them all soon.
        const int64_t lead =
            int16_ || part.size() > ProductTiles()
                ? point_weights_
                : problem_.inputs * std::min<int64_t>(output_vectors_, 4) * kernels_.lanes;
        queue.Add(weights + run.begin * point_weights_ + lead, weights + run.end * point_weights_);
        Multiply(arguments, input, output, run, queue, thread);
      });
      ParallelFor(arguments.team, part.size(), [&](int64_t task, int thread) {
        const int64_t tile = output.tiles.begin + task;
        TransformOutput(arguments, output, {tile, tile + 1}, thread);
      });
    }
  }

  template <typename Visit>
  void ForEachRow(Range tiles, const Visit& visit) const {
    while (!tiles.empty()) {
      const int64_t layer = tiles.begin / layer_tiles_;
      const int64_t in_layer = tiles.begin % layer_tiles_;
      const AxisTiles::Position column = width_.ByLattice(in_layer % width_.count());
      const Row row = {layer / depth_.count(),
                       {depth_.StartByGroup(layer % depth_.count()),
                        height_.ByLattice(in_layer / width_.count()).start, column.start},
                       std::min(column.left_in_lattice, tiles.size()),
                       tiles.begin};
      visit(row);
      tiles.begin += row.tiles;
    }
  }

  float* PointsOf(const Block& block, int64_t tile) const {
    return block.points + (tile - block.tiles.begin) * tile_floats_;
  }

  TileRun InputOf(const Planes& input, const Row& row) const {
    const StencilAxis& width = width_.axis();
    TileRun run = {.tiles = row.tiles,
                   .rows = {},
                   .voxel_stride = input.voxel_stride,
                   .width = width.input,
                   .first_column = width_.FirstInput(row.start[2]),
                   .column_step = width.dilation,
                   .advance = width_.outputs() * width.stride};
    for (int d = 0; d < depth_.points(); ++d) {
      const int64_t z = depth_.Input(row.start[0], d);
      if (z < 0) continue;
      const auto* plane = input.at<const float>(row.entry * depth_.axis().input + z);
      for (int h = 0; h < height_.points(); ++h) {
        const int64_t y = height_.Input(row.start[1], h);
        if (y >= 0)
          run.rows[d * height_.points() + h] = plane + y * width.input * input.voxel_stride;
      }
    }
    return run;
  }

  // A row that starts a lattice other than the first lies among columns that are already in cache.
  bool IsFresh(const Row& row) const { return row.start[2] % width_.group() == 0; }

  void QueueInput(const RunArguments& arguments, Range tiles, PrefetchQueue& queue) const {
    ForEachRow(tiles, [&](const Row& row) {
      if (!IsFresh(row)) return;
      const TileRun run = InputOf(arguments.inputs[0], row);
      const int64_t columns = ((row.tiles - 1) * run.advance + width_.points()) * run.column_step;
      const int64_t first = std::clamp<int64_t>(run.first_column, 0, run.width);
      const int64_t end = std::clamp<int64_t>(run.first_column + columns, 0, run.width);
      for (const float* start :
           std::span(run.rows).first(static_cast<size_t>(layout_.depth) * layout_.height)) {
        if (start) queue.Add(start + first * run.voxel_stride, start + end * run.voxel_stride);
      }
    });
  }

  void QueueOutput(const RunArguments& arguments, const Block& block, PrefetchQueue& queue) const {
    const int64_t width = width_.axis().output;
    ForEachRow(block.tiles, [&](const Row& row) {
      if (!IsFresh(row)) return;
      const int64_t columns = std::min(row.tiles * width_.group(), width - row.start[2]);
      for (int d = 0; d < depth_.outputs() && depth_.Output(row.start[0], d) >= 0; ++d) {
        const OutputPlane plane = OutputPlaneOf(arguments, output().shape, PlaneOf(row, d));
        const Voxels<const float> written = {plane.streaming ? nullptr : plane.output.data,
                                             plane.output.stride};
        for (const auto& [data, stride] : {written, plane.residual, plane.late_residual}) {
          for (int h = 0; data && h < height_.outputs() && height_.Output(row.start[1], h) >= 0;
               ++h) {
            const int64_t first = height_.Output(row.start[1], h) * width + row.start[2];
            queue.Add(data + first * stride,
                      data + (first + columns - 1) * stride + problem_.outputs);
          }
        }
      }
    });
  }

  void TransformInput(const RunArguments& arguments, const Block& block, Range tiles,
                      Range channels) const {
    const int64_t offset = channels.begin / kernels_.lanes * block.vector_stride;
    ForEachRow(tiles, [&](const Row& row) {
      TileRun run = InputOf(arguments.inputs[0], row);
      if (problem_.input_slope) {
        run.norm = {VoxelsOf(arguments.inputs[2], 0, row.entry).data,
                    VoxelsOf(arguments.inputs[3], 0, row.entry).data, *problem_.input_slope};
      }
      kernels_.transform_input(layout_, run, channels, PointsOf(block, row.first_tile) + offset,
                               block.vector_stride);
    });
  }

  void Multiply(const RunArguments& arguments, const Block& input, const Block& output,
                Range points, PrefetchQueue& queue, int thread) const {
    const auto* weights = reinterpret_cast<const float*>(arguments.packed_weights);
    queue.SpreadOver(points.size() * problem_.inputs * std::max<int64_t>(output_vectors_ / 2, 1) *
                     CeilDiv(input.tiles.size(), kernels_.tile_rows));
    if (int16_) {
      // Its tiles all fit one bank.
      const int64_t first = points.begin * kernels_.lanes;
      return int16_->multiply_points(
          {input.points + first, output.points + first, input.vector_stride, input.tiles.size(),
           points.size(), int16_filter_.Matrix(arguments.packed_weights, points.begin),
           point_weights_},
          queue, arguments.scratch + thread * PrivateBytes());
    }
    PointProduct product = {.vector_stride = input.vector_stride,
                            .inputs = problem_.inputs,
                            .outputs = problem_.outputs};
    if (GathersRows()) {
      product.gathered = reinterpret_cast<float*>(arguments.scratch + thread * PrivateBytes());
    }
    const int64_t tiles = input.tiles.size();
    // Points follow one another up to the end of a bank.
    const int64_t bank_points = int64_t{layout_.bank_slices} * layout_.height * layout_.width;
    int64_t bank = points.begin / bank_points;
    int64_t slot = points.begin % bank_points;
    for (int64_t point = points.begin; point < points.end; ++point, ++slot) {
      if (slot == bank_points) {
        ++bank;
        slot = 0;
      }
      const int64_t offset = bank * tiles * tile_floats_ + slot * kernels_.lanes;
      const int64_t next = offset + kCacheLine / 4;
      product.weights = weights + point * point_weights_;
      for (int64_t first = 0; first < tiles; first += product.tiles) {
        const int64_t at = offset + first * tile_floats_;
        product.input = input.points + at;
        product.output = output.points + at;
        const bool is_last = tiles - first < ProductTiles() + kernels_.tile_rows;
        product.tiles = is_last ? tiles - first : ProductTiles();
        product.next_input = is_last ? next - at : ProductTiles() * tile_floats_;
        kernels_.multiply(product, queue);
      }
    }
  }

  void TransformOutput(const RunArguments& arguments, const Block& block, Range tiles,
                       int thread) const {
    ForEachRow(tiles, [&](const Row& row) {
      std::array<OutputPlane, kMaxAxisOutputs> planes;
      TileTarget target;
      target.column_step = width_.axis().dilation;
      for (int d = 0; d < depth_.outputs(); ++d) {
        const bool has_plane = depth_.Output(row.start[0], d) >= 0;
        if (has_plane) planes[d] = OutputPlaneOf(arguments, output().shape, PlaneOf(row, d));
        for (int h = 0; h < height_.outputs(); ++h) {
          const int64_t y = height_.Output(row.start[1], h);
          target.rows[d * height_.outputs() + h] = {has_plane && y >= 0 ? &planes[d] : nullptr,
                                                    y * width_.axis().output};
        }
      }
      for (int64_t tile = 0; tile < row.tiles; ++tile) {
        target.first_column = row.start[2] + tile * width_.group();
        target.columns = width_.outputs();
        while (width_.Output(target.first_column, static_cast<int>(target.columns) - 1) < 0) {
          --target.columns;
        }
        const bool is_finite =
            kernels_.transform_output(layout_, PointsOf(block, row.first_tile + tile),
                                      block.vector_stride, problem_.outputs, target);
        // A normalisation has spread one such value over the whole volume already.
        if (!is_finite && !problem_.input_slope) ComputeDirectly(arguments, row, target, thread);
      }
    });
    FinishStores(arguments);
  }

  int64_t PlaneOf(const Row& row, int d) const {
    return row.entry * depth_.axis().output + depth_.Output(row.start[0], d);
  }

  // The transforms spread a NaN or an Inf over the whole tile; it belongs only in its own stencils.
  void ComputeDirectly(const RunArguments& arguments, const Row& row, const TileTarget& target,
                       int thread) const {
    std::byte* scratch = arguments.scratch + thread * PrivateBytes();
    // Neighbouring columns go together, unless other lattices lie between them.
    const int64_t together = target.column_step == 1 ? target.columns : 1;
    for (int d = 0; d < depth_.outputs() && depth_.Output(row.start[0], d) >= 0; ++d) {
      for (int h = 0; h < height_.outputs() && height_.Output(row.start[1], h) >= 0; ++h) {
        const int64_t y = height_.Output(row.start[1], h);
        for (int64_t w = 0; w < target.columns; w += together) {
          const int64_t x = target.first_column + w * target.column_step;
          spare_.Run(arguments, {PlaneOf(row, d), {y, y + 1}, {x, x + together}, 0, scratch});
        }
      }
    }
  }

  Machine machine_;
  ConvProblem problem_;
  TileShape shape_;
  TileLayout layout_;
  const WinogradKernels& kernels_;
  const Int16Kernels* int16_;  // Null for FP32 products.
  Int16Filter int16_filter_;
  AxisTiles depth_;
  AxisTiles height_;
  AxisTiles width_;
  int64_t input_vectors_;
  int64_t output_vectors_;
  int64_t tile_floats_;
  int64_t point_weights_;
  int64_t filter_bytes_;
  SpareDirect spare_;
  int64_t layer_tiles_;  // The tiles at one depth.
  int64_t all_tiles_;
  int64_t thread_block_;
  double plane_cycles_;
};

}  // namespace

OperatorPtr PlanWinograd(const Machine& machine, const ConvProblem& problem, const TileShape& shape,
                         Products products) {
  return std::make_shared<WinogradConv>(machine, problem, shape, products);
}

}  // namespace cuboid
