#include "kernels/graph/windows/skipping_kernel.h"

#include <algorithm>

#include "kernels/graph/windows/region.h"

namespace cuboid {
namespace {

// What a longer reach may take, where the budget has room.
constexpr int64_t kReachBytes = int64_t{256} << 20;
// With more windows over one voxel, the region's books would make steps too long.
constexpr int64_t kMostCovering = 4096;

Tiling TilingFor(const op::SlidingWindows& windows, const TensorSpec& output) {
  return TilingOf(windows.options, windows.networks->front().outputs()[0].spec.shape, output.shape);
}

}  // namespace

bool CanGainBySkipping(const op::SlidingWindows& windows, const TensorSpec& output) {
  auto passes_per_look =
      static_cast<double>(windows.networks->size() * FlipsOf(windows.options).size());
  int64_t covering = 1;
  for (const AxisTiling& axis : TilingFor(windows, output)) {
    passes_per_look *= static_cast<double>(axis.count()) /
                       static_cast<double>(AxisCells(axis).first_look().size());
    covering = CheckedMul(covering, axis.MostCovering());
  }
  return passes_per_look >= 2 && covering <= kMostCovering;
}

SkippingKernel::SkippingKernel(const Target& target, const op::SlidingWindows& windows,
                               const TensorSpec& input, const TensorSpec& output)
    : SubgraphKernel(output),
      has_half_sums_(windows.options.half_sums),
      networks_(std::ssize(*windows.networks)),
      tiling_(TilingFor(windows, output)),
      cells_{AxisCells(tiling_[0]), AxisCells(tiling_[1]), AxisCells(tiling_[2])},
      // One layer of windows, whose starts may be rounded either way.
      least_reach_(tiling_[0].count() > 1 ? tiling_[0].Start(1) - tiling_[0].Start(0) + 1 : 0),
      windows_(WithoutOwnBytes(target), windows.options, *windows.networks, windows.numa_nodes,
               input, output),
      reach_(AffordableReach(target.memory_budget,
                             VoxelsPerPlane(input.shape) * input.shape[4] * SizeOf(input.type))) {}

Planes SkippingKernel::SumsRing(int64_t reach) const {
  const Shape& shape = output().shape;
  const TensorSpec plane = {DataType::kFp32, {shape[2], shape[3], has_half_sums_ ? 0 : shape[4]}};
  return {nullptr, std::min(shape[1], tiling_[0].window() + reach), plane.bytes()};
}

int64_t SkippingKernel::OwnBytes(int64_t reach) const {
  const auto blender_bytes = [&](int64_t planes) {
    return Blender::Bytes(tiling_, has_half_sums_, output().shape[4], networks_, planes);
  };
  const Planes sums = SumsRing(reach);
  return CheckedAdd(
      CheckedAdd(CheckedMul(sums.capacity, sums.plane_bytes), Region::Bytes(tiling_, cells_)),
      blender_bytes(reach) - blender_bytes(0));
}

Target SkippingKernel::WithoutOwnBytes(Target target) const {
  target.memory_budget = std::max<int64_t>(target.memory_budget - OwnBytes(least_reach_), 0);
  return target;
}

int64_t SkippingKernel::AffordableReach(int64_t budget, int64_t input_plane_bytes) const {
  const Memory others = windows_.memory();
  const int64_t least_bytes = OwnBytes(least_reach_);
  const int64_t room = budget - others.held - others.working - least_bytes;
  Range reaches = {least_reach_, std::max(least_reach_, tiling_[0].length()) + 1};
  while (reaches.size() > 1) {
    const int64_t reach = reaches.begin + reaches.size() / 2;
    const int64_t more = OwnBytes(reach) - least_bytes;
    const bool fits = room > 0 && more <= room &&
                      more + (reach - least_reach_) * input_plane_bytes <= kReachBytes;
    (fits ? reaches.begin : reaches.end) = reach;
  }
  return reaches.begin;
}

int64_t SkippingKernel::LayersNeededBy(int64_t cells) const {
  return tiling_[0].Covering({0, cells_[0].Elements(cells).begin + reach_ + 1}).end;
}

int64_t SkippingKernel::SlabEnd(int64_t begin, int64_t /*wanted*/) const {
  const int64_t z = begin % tiling_[0].length();
  const int64_t left = cells_[0].Elements(cells_[0].Holding(z)).end - z;
  return begin + std::min(left, HalfSums::SlabPlanes(tiling_, output().shape[4]));
}

// From the first window that may have to run again, to the last look that can choose one.
std::optional<Range> SkippingKernel::InputPlanes(int /*input*/, Range planes) const {
  const AxisTiling& depth = tiling_[0];
  const int64_t cells = cells_[0].Holding(planes.begin % depth.length());
  const int64_t seen = Region::Surroundings(depth, LayersNeededBy(cells) - 1).end;
  const int64_t end = depth.Start(depth.Covering({0, seen}).end - 1) + windows_.options().window[0];
  const int64_t length = windows_.input().shape[1];
  const int64_t first = planes.begin / depth.length() * length;
  return Range{first + depth.Covered(cells_[0].Windows(cells).begin).begin,
               first + (depth.count() == 1 ? length : std::min(end, length))};
}

SubgraphKernel::Memory SkippingKernel::memory() const {
  Memory memory = windows_.memory();
  memory.held = CheckedAdd(memory.held, OwnBytes(reach_));
  memory.spare += OwnBytes(reach_) - OwnBytes(least_reach_);
  for (const AxisCells& axis : cells_) memory.resident += axis.bytes();
  return memory;
}

}  // namespace cuboid
