#include "kernels/ops/conv/winograd.h"

#include <algorithm>

#include "kernels/base/text.h"
#include "kernels/ops/conv/spare_direct.h"
#include "kernels/ops/conv/tapwise.h"
#include "kernels/ops/conv/winograd_choice.h"
#include "kernels/ops/conv/winograd_grid.h"
#include "kernels/ops/conv/winograd_products.h"
#include "kernels/ops/loops/output_plane.h"

namespace cuboid {
namespace {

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
        grid_(problem, shape),
        products_(machine, kernels_, problem, shape, products),
        spare_(machine, problem, products_.filter_bytes()),
        shares_filter_(TeamSharesFilter(machine, products, products_.filter_bytes())),
        phases_(PhaseCount(problem.geometry)),
        input_vectors_(CeilDiv(problem.inputs, kernels_.lanes)),
        output_vectors_(CeilDiv(problem.outputs, kernels_.lanes)),
        tile_floats_(kTileSlots * kernels_.lanes),
        thread_block_(std::min(ThreadBlockTiles(), grid_.count())),
        cost_(WinogradCost(machine, problem, shape, products)),
        plane_cycles_(cost_ / static_cast<double>(output().shape[1])) {}

  std::string algorithm() const override {
    return StrCat("Winograd ", grid_.depth().outputs(), "x", grid_.height().outputs(), "x",
                  grid_.width().outputs(), products_.name(),
                  problem_.input_slope ? " normalising" : "");
  }

  bool TakesVoxelStrides() const override { return true; }

  // One for each tile, in the first plane of its layer. A small tile's would be as large as itself.
  std::optional<TallyLayout> tally_layout() const override {
    constexpr int64_t kLeastVoxels = 8;
    const int64_t depth = grid_.depth().outputs();
    if (phases_ > 1 || grid_.depth().output_step() > 1 ||
        depth * grid_.height().outputs() * grid_.width().outputs() < kLeastVoxels) {
      return std::nullopt;
    }
    return TallyLayout{grid_.layer_tiles(), depth};
  }

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    // Every slab reads the whole filter, so it should have the tiles to be worth that.
    const int64_t worthwhile = CeilDiv(kTeamBlockTiles, grid_.layer_tiles()) *
                               grid_.depth().outputs() * PhaseCount(grid_.depth().axis());
    return grid_.SlabEnd(begin,
                         SlabEndWithinStep(begin, std::max(wanted, worthwhile), plane_cycles_));
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    return spare_.op()->InputPlanes(input, planes);
  }

  int64_t Portions(Range planes) const override {
    return std::min(PortionsFor(plane_cycles_ * static_cast<double>(planes.size())),
                    CeilDiv(grid_.TilesOf(planes).size(), kTeamBlockTiles));
  }

  double cost() const override { return cost_; }

  OperatorPtr Leaner(Saving saving) const override {
    const int depth = grid_.depth().outputs();
    const std::optional<WinogradChoice> choice =
        saving == Saving::kPlanes
            ? ChooseTile(machine_, problem_, depth - 1)
            : ChooseTile(machine_, problem_, depth, products_.filter_bytes() - 1);
    if (problem_.input_slope && !choice) return nullptr;
    OperatorPtr direct =
        TapwiseCost(machine_, problem_) ? PlanTapwise(machine_, problem_) : spare_.op();
    if (!problem_.input_slope && (!choice || choice->cost > direct->cost())) return direct;
    return PlanWinograd(machine_, problem_, choice->shape, choice->products);
  }

  int64_t ScratchBytes(int threads) const override {
    const int64_t team_tiles = std::min({kTeamBlockTiles, grid_.count(), MostTeamTiles(threads)});
    const int64_t team_vectors = HasRoomForOutput() ? std::max(input_vectors_, output_vectors_)
                                                    : input_vectors_ + output_vectors_;
    return threads * PrivateBytes() +
           std::max(shares_filter_ ? 0 : threads * ThreadBlockBytes(),
                    RoundUp(team_vectors * VectorStride(team_tiles) * 4, kCacheLine));
  }

  std::optional<Packing> packing() const override {
    std::string key = StrCat("winograd", products_.name());
    for (size_t i = 0; i < 3; ++i) {
      const StencilAxis& axis = problem_.geometry.axes[i];
      key += StrCat(" ", static_cast<int>(shape_[i]), "/", axis.transposed ? axis.stride : 0);
    }
    return spare_.PackingAfter(key);
  }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    products_.Pack(team, reinterpret_cast<const float*>(weights), packed);
    spare_.Reset(packed);
  }

  void Run(const RunArguments& arguments) const override {
    const Range slab = grid_.TilesOf(arguments.planes);
    const Range share = EvenPart(slab.size(), arguments.portions, arguments.portion);
    const Range tiles = {slab.begin + share.begin, slab.begin + share.end};
    std::byte* buffer = arguments.scratch + arguments.team.threads * PrivateBytes();
    // Both ways do the same arithmetic, so the choice may depend on the team.
    if (tiles.size() <= MostTeamTiles(arguments.team.threads)) {
      RunAsTeam(arguments, tiles, reinterpret_cast<float*>(buffer));
    } else {
      RunByThread(arguments, tiles, buffer);
    }
  }

 private:
  int64_t VectorStride(int64_t tiles) const { return layout_.banks * tiles * tile_floats_; }

  // Whether a team's products fit in the second half of their inputs' slots.
  bool HasRoomForOutput() const { return PointCount(shape_) <= kTileSlots / 2; }

  // The scratch starts with this much for each thread.
  int64_t PrivateBytes() const {
    return std::max(products_.ThreadScratchBytes(), spare_.op()->ScratchBytes(1));
  }
  std::byte* PrivateScratch(const RunArguments& arguments, int thread) const {
    return arguments.scratch + thread * PrivateBytes();
  }

  // A slab with more tiles than this is dealt out to the threads.
  int64_t MostTeamTiles(int threads) const {
    return shares_filter_ ? grid_.count() : threads * int64_t{kernels_.tile_rows} / 2 - 1;
  }

  // A thread's products overwrite their inputs, unless a later phase needs those.
  int64_t ThreadVectors() const {
    return phases_ > 1 ? input_vectors_ + output_vectors_
                       : std::max(input_vectors_, output_vectors_);
  }

  int64_t ThreadBlockTiles() const {
    const int64_t tile_bytes = ThreadVectors() * PointCount(shape_) * kernels_.lanes * 4;
    // A larger block reads the filter less often, but should leave room for it in the cache.
    const int64_t room = std::min(machine_.l2_bytes * 2 / 3, int64_t{384} << 10);
    const bool large = 24 * tile_bytes <= room || products_.filter_bytes() > 4 * machine_.l2_bytes;
    return large ? 24 : 12;
  }

  int64_t ThreadBlockBytes() const {
    return RoundUp(ThreadVectors() * VectorStride(thread_block_) * 4, kCacheLine);
  }

  // Each thread takes blocks of its own through all three stages. Products that overwrite their
  // input go to the slot before it, so the input then starts one slot in.
  void RunByThread(const RunArguments& arguments, Range tiles, std::byte* buffers) const {
    const int64_t blocks = RoundUp(CeilDiv(tiles.size(), thread_block_), arguments.team.threads);
    ParallelFor(arguments.team, blocks, [&](int64_t task, int thread) {
      const Range part = EvenPart(tiles.size(), blocks, task);
      const Range own = {tiles.begin + part.begin, tiles.begin + part.end};
      const TileBlock output = {own,
                                reinterpret_cast<float*>(buffers + thread * ThreadBlockBytes()),
                                VectorStride(own.size())};
      const int64_t apart = phases_ > 1 ? output_vectors_ * output.vector_stride : kernels_.lanes;
      const TileBlock input = {own, output.points + apart, output.vector_stride};
      TransformInput(arguments, input, own, {0, problem_.inputs});
      for (int64_t phase = 0; phase < phases_; ++phase) {
        PrefetchQueue queue;
        grid_.QueueOutput(arguments, own, PhaseAlongAxes(problem_.geometry, phase), queue);
        if (phase + 1 == phases_) {
          grid_.QueueInput(arguments, {own.end, std::min(own.end + own.size(), tiles.end)}, queue);
        }
        products_.Multiply({arguments.packed_weights,
                            input,
                            output,
                            phase,
                            {0, PointCount(shape_)},
                            PrivateScratch(arguments, thread)},
                           queue);
        TransformOutput(arguments, output, own, phase, thread);
      }
    });
  }

  // The team shares each stage of one large block, so that the filter is read once between them,
  // and a few tiles are enough work for many threads.
  void RunAsTeam(const RunArguments& arguments, Range tiles, float* buffer) const {
    const int64_t blocks = CeilDiv(tiles.size(), kTeamBlockTiles);
    for (int64_t index = 0; index < blocks; ++index) {
      const Range part = EvenPart(tiles.size(), blocks, index);
      const TileBlock input = {
          {tiles.begin + part.begin, tiles.begin + part.end}, buffer, VectorStride(part.size())};
      const int64_t apart = HasRoomForOutput() ? kTileSlots / 2 * kernels_.lanes
                                               : input_vectors_ * input.vector_stride;
      const TileBlock output = {input.tiles, buffer + apart, input.vector_stride};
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
      for (int64_t phase = 0; phase < phases_; ++phase) {
        ParallelFor(arguments.team, runs, [&](int64_t task, int thread) {
          products_.MultiplyFetchingWeights({arguments.packed_weights, input, output, phase,
                                             EvenPart(points, runs, task),
                                             PrivateScratch(arguments, thread)});
        });
        ParallelFor(arguments.team, part.size(), [&](int64_t task, int thread) {
          const int64_t tile = output.tiles.begin + task;
          TransformOutput(arguments, output, {tile, tile + 1}, phase, thread);
        });
      }
    }
  }

  float* PointsOf(const TileBlock& block, int64_t tile) const {
    return block.points + (tile - block.tiles.begin) * tile_floats_;
  }

  void TransformInput(const RunArguments& arguments, const TileBlock& block, Range tiles,
                      Range channels) const {
    const int64_t offset = channels.begin / kernels_.lanes * block.vector_stride;
    grid_.ForEachRow(tiles, {}, [&](const TileRow& row) {
      TileRun run = grid_.InputOf(arguments.inputs[0], row);
      if (problem_.input_slope) {
        run.norm = {VoxelsOf(arguments.inputs[2], 0, row.entry).data,
                    VoxelsOf(arguments.inputs[3], 0, row.entry).data, *problem_.input_slope};
      }
      kernels_.transform_input(layout_, run, channels, PointsOf(block, row.first_tile) + offset,
                               block.vector_stride);
    });
  }

  Moments ClearedTally(const RunArguments& arguments, const TileRow& row, int64_t tile) const {
    if (!arguments.tallies) return {};
    return ClearedMoments(*arguments.tallies, grid_.PlaneOf(row, 0),
                          (row.first_tile + tile) % grid_.layer_tiles(), problem_.outputs);
  }

  void TransformOutput(const RunArguments& arguments, const TileBlock& block, Range tiles,
                       int64_t phase, int thread) const {
    grid_.ForEachRow(tiles, PhaseAlongAxes(problem_.geometry, phase), [&](const TileRow& row) {
      std::array<OutputPlane, kMaxAxisOutputs> planes;
      TileTarget target = grid_.TargetOf(arguments, row, planes);
      for (int64_t tile = 0; tile < row.tiles; ++tile) {
        grid_.MoveToTile(row, tile, target);
        if (target.columns.empty()) continue;
        target.moments = ClearedTally(arguments, row, tile);
        const bool is_finite =
            kernels_.transform_output(layout_, PointsOf(block, row.first_tile + tile),
                                      block.vector_stride, problem_.outputs, target);
        // A normalisation has spread one such value over the whole volume already.
        if (is_finite || problem_.input_slope) continue;
        target.moments = ClearedTally(arguments, row, tile);
        ComputeDirectly(arguments, row, target, thread);
      }
    });
    FinishStores(arguments);
  }

  // The transforms spread a NaN or an Inf over the whole tile; it belongs only in its own stencils.
  void ComputeDirectly(const RunArguments& arguments, const TileRow& row, const TileTarget& target,
                       int thread) const {
    std::byte* scratch = PrivateScratch(arguments, thread);
    // Neighbouring columns go together, unless other lattices lie between them.
    const int64_t together = target.column_step == 1 ? target.columns.size() : 1;
    for (int d = 0; d < grid_.depth().outputs(); ++d) {
      for (int h = 0; h < grid_.height().outputs(); ++h) {
        const int64_t plane = grid_.PlaneOf(row, d);
        const int64_t y = grid_.height().Output(row.start[1], h);
        if (plane < 0 || y < 0) continue;
        for (int64_t w = target.columns.begin; w < target.columns.end; w += together) {
          const int64_t x = target.first_column + w * target.column_step;
          spare_.Run(arguments, {plane, {y, y + 1}, {x, x + together}, 0, scratch});
          if (!target.moments.sums) continue;
          KernelsFor<PointwiseKernels>(machine_.isa)
              .add_moments(VoxelsOf(arguments.output, plane, y * output().shape[3] + x), together,
                           problem_.outputs, target.moments);
        }
      }
    }
  }

  Machine machine_;
  ConvProblem problem_;
  TileShape shape_;
  TileLayout layout_;
  const WinogradKernels& kernels_;
  WinogradGrid grid_;
  PointProducts products_;
  SpareDirect spare_;
  bool shares_filter_;
  int64_t phases_;
  int64_t input_vectors_;
  int64_t output_vectors_;
  int64_t tile_floats_;
  int64_t thread_block_;
  double cost_;
  double plane_cycles_;
};

}  // namespace

OperatorPtr PlanWinograd(const Machine& machine, const ConvProblem& problem, const TileShape& shape,
                         Products products) {
  return std::make_shared<WinogradConv>(machine, problem, shape, products);
}

}  // namespace cuboid
