// Shares the voxels of some planes among a team, for operators that treat each voxel alone.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/ops/operator.h"

namespace cuboid {

// Calls body(plane, voxels) for the pieces of the run's portion of a tensor of the given shape.
template <typename Body>
void ForEachVoxelRun(const RunArguments& arguments, const Shape& shape, const Body& body) {
  const Range planes = arguments.planes;
  constexpr int64_t kTaskElements = int64_t{1} << 15;
  const int64_t voxels = VoxelsPerPlane(shape);
  const int64_t total = planes.size() * voxels;
  const int64_t per_task = CeilDiv(kTaskElements, ChannelCount(shape));
  ParallelForPortion(arguments, CeilDiv(total, per_task), [&](int64_t task, int) {
    const int64_t end = std::min(total, (task + 1) * per_task);
    for (int64_t at = task * per_task; at < end;) {
      const int64_t first = at % voxels;
      const int64_t count = std::min(voxels - first, end - at);
      body(planes.begin + at / voxels, Range{first, first + count});
      at += count;
    }
  });
}

// The same for all of `planes` at once.
template <typename Body>
void ForEachVoxelRun(const Team& team, const Shape& shape, Range planes, const Body& body) {
  ForEachVoxelRun({.team = team, .planes = planes}, shape, body);
}

// An operator that can run any few voxels on the calling thread, as a chain needs.
class VoxelOperator : public PlanewiseOperator {
 public:
  using PlanewiseOperator::PlanewiseOperator;

  bool TakesVoxelStrides() const override { return true; }

  void Run(const RunArguments& arguments) const override {
    ForEachVoxelRun(arguments, output().shape, [&](int64_t plane, Range voxels) {
      RunVoxels(arguments, plane, voxels);
      FinishStores(arguments);
    });
  }
  virtual void RunVoxels(const RunArguments& arguments, int64_t plane, Range voxels) const = 0;
};

}  // namespace cuboid
