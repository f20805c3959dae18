#include "kernels/ops/stencil/stencil_operator.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace cuboid {
namespace {

constexpr double kTaskCycles = 4e5;
// A block has enough rows for the columns at its borders to fill a register tile, unless a huge
// stencil would make it so slow that it held up a cancellation.
constexpr int64_t kTileVoxels = 8;
constexpr int64_t kLeastColumns = 48;
constexpr double kSlowVoxelCycles = 1e5;

}  // namespace

std::optional<AxisSource> StencilSource(const StencilGeometry& geometry, int axis) {
  if (axis < 1 || axis > 3) return std::nullopt;
  const StencilAxis& along = geometry.axes[axis - 1];
  const double centre =
      static_cast<double>(along.span() - 1) / 2 - static_cast<double>(along.pad_before);
  const auto stride = static_cast<double>(along.stride);
  if (along.transposed) return AxisSource{axis, -centre / stride, 1 / stride};
  return AxisSource{axis, centre, stride};
}

StencilOperator::StencilOperator(const Machine& machine, const StencilGeometry& geometry,
                                 TensorSpec output, int64_t parts, double voxel_cost)
    : Operator(std::move(output)),
      geometry_(geometry),
      segments_{SegmentsOf(geometry.axes[0]), SegmentsOf(geometry.axes[1]),
                SegmentsOf(geometry.axes[2])},
      parts_(parts),
      voxel_cost_(std::max(voxel_cost, 1.0)),
      cache_bytes_(machine.l2_bytes / 2) {}

int64_t StencilOperator::ScratchBytes(int threads) const {
  const auto& [depth, height, width] = geometry_.axes;
  const int64_t tap_rows = std::min(depth.taps, depth.input) * std::min(height.taps, height.input);
  return threads * RoundUp(tap_rows * int64_t{sizeof(TapRow)}, kCacheLine);
}

int64_t StencilOperator::SlabEnd(int64_t begin, int64_t wanted) const {
  const auto voxels = static_cast<double>(VoxelsPerPlane(output().shape));
  return SlabEndWithinStep(begin, wanted, voxel_cost_ * static_cast<double>(parts_) * voxels);
}

std::optional<Range> StencilOperator::InputPlanes(int input, Range planes) const {
  return input == 0 ? std::optional(geometry_.InputPlanes(planes)) : std::nullopt;
}

double StencilOperator::cost() const {
  const Shape& shape = output().shape;
  return voxel_cost_ * static_cast<double>(parts_) *
         static_cast<double>(shape[1] * VoxelsPerPlane(shape));
}

int64_t StencilOperator::Portions(Range planes) const {
  return PortionsFor(cost() / static_cast<double>(output().shape[1]) *
                     static_cast<double>(planes.size()));
}

void StencilOperator::Run(const RunArguments& arguments) const {
  RunBlocks(arguments, GridFor(arguments.inputs[0].voxel_stride));
}

StencilOperator::BlockGrid StencilOperator::GridFor(int64_t input_voxel_stride) const {
  const int64_t height = geometry_.axes[1].output;
  const int64_t width = geometry_.axes[2].output;
  int64_t voxel_bytes = input_voxel_stride * SizeOf(output().type);
  voxel_bytes *= std::min(geometry_.axes[0].taps, geometry_.axes[0].input);
  const int64_t task_voxels = std::min(static_cast<int64_t>(kTaskCycles / voxel_cost_),
                                       cache_bytes_ / std::max<int64_t>(voxel_bytes, 1));
  const bool slow = voxel_cost_ > kSlowVoxelCycles;
  const int64_t rows = std::max(task_voxels / width, slow ? 1 : kTileVoxels);
  // A slab may be one plane, so its few blocks should divide evenly among the threads.
  const auto row_blocks = std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(height / rows * 3 / 2))), 1,
      height);
  const int64_t columns =
      std::max(task_voxels / (height / row_blocks), slow ? kTileVoxels : kLeastColumns);
  return {row_blocks, std::max<int64_t>(width / columns, 1)};
}

void StencilOperator::RunBlocks(const RunArguments& arguments, BlockGrid grid) const {
  const int64_t thread_scratch = ScratchBytes(1);
  const int64_t blocks = grid.rows * grid.columns;
  const int64_t planes = arguments.planes.size();
  // Planes advance before rows, because their stencils overlap in rows that are still in cache.
  ParallelForPortion(arguments, parts_ * blocks * planes, [&](int64_t task, int thread) {
    const int64_t index = task / planes % blocks;
    RunBlock(arguments,
             {.plane = arguments.planes.begin + task % planes,
              .rows = EvenPart(geometry_.axes[1].output, grid.rows, index / grid.columns),
              .columns = EvenPart(geometry_.axes[2].output, grid.columns, index % grid.columns),
              .part = task / planes / blocks,
              .scratch = arguments.scratch + thread * thread_scratch,
              .index = index});
    FinishStores(arguments);
  });
}

void StencilOperator::RunAllParts(const RunArguments& arguments, StencilBlock block) const {
  for (block.part = 0; block.part < parts_; ++block.part) RunBlock(arguments, block);
}

void StencilOperator::RunBlock(const RunArguments& arguments, const StencilBlock& block) const {
  const auto& [depth_axis, height_axis, width_axis] = geometry_.axes;
  const Planes& input = arguments.inputs[0];
  const int64_t plane_stride = input.plane_bytes / SizeOf(output().type);
  const int64_t row_stride = width_axis.input * input.voxel_stride;
  const int64_t first_plane = block.plane / depth_axis.output * depth_axis.input;
  const int64_t z = block.plane % depth_axis.output;
  TapSegment depth;
  for (auto segment = segments_[0].begin(); depth.outputs.count == 0; ++segment) {
    depth = segment->Within({z, z + 1});
  }

  auto* tap_rows = reinterpret_cast<TapRow*>(block.scratch);
  for (const TapSegment& all_rows : segments_[1]) {
    const TapSegment height = all_rows.Within(block.rows);
    if (height.outputs.count == 0) continue;
    for (const TapSegment& all_columns : segments_[2]) {
      const TapSegment width = all_columns.Within(block.columns);
      if (width.outputs.count == 0) continue;
      int64_t count = 0;
      for (int64_t d = 0; d < depth.taps.count && width.taps.count > 0; ++d) {
        const int64_t plane = first_plane + depth.first_input + d * depth.input_tap_step;
        const int64_t plane_offset = plane % input.capacity * plane_stride;
        for (int64_t h = 0; h < height.taps.count; ++h) {
          tap_rows[count++] = {
              plane_offset + h * height.input_tap_step * row_stride,
              (depth.taps[d] * height_axis.taps + height.taps[h]) * width_axis.taps +
                  width.taps[0]};
        }
      }
      // A region that lies wholly on padding gets no address outside the input.
      const int64_t reads = count > 0 ? 1 : 0;
      RunRegion(
          arguments, block,
          {.rows = height.outputs.count,
           .columns = width.outputs.count,
           .input_row_step = reads * height.input_step * row_stride,
           .input_column_step = reads * width.input_step * input.voxel_stride,
           .first_voxel = (height.outputs.first - block.first_output_row) * width_axis.output +
                          width.outputs.first,
           .voxel_row_step = height.outputs.step * width_axis.output,
           .voxel_column_step = width.outputs.step,
           .tap_rows = tap_rows,
           .tap_row_count = count,
           .taps_per_row = width.taps.count,
           .input_tap_step = width.input_tap_step * input.voxel_stride,
           .tap_step = width.taps.step,
           .padded_taps = depth.padded_taps * height.padded_taps * width.padded_taps,
           .wanted_next = arguments.wanted_next},
          reads * ((height.first_input - block.first_input_row) * row_stride +
                   width.first_input * input.voxel_stride));
    }
  }
}

}  // namespace cuboid
