// Finds the connected parts of a volume, by joining the runs of equal voxels along its rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "kernels/base/parallel.h"
#include "kernels/ops/scan/volume.h"

namespace cuboid::scan {

// Lives for one run of an operator, in its scratch space. That holds one number for each run of
// voxels; the runs themselves are found again whenever they are needed.
class Components {
 public:
  // Writes the group of each voxel of a row. Neighbours of one group connect, unless it is 0.
  using GroupsOfRow = std::function<void(int64_t plane, int64_t row, uint16_t* groups, int thread)>;

  struct Run {
    int32_t row;
    int32_t begin;
    int32_t end;
    uint16_t group;
    // Runs are numbered in the order of their voxels.
    int32_t number;
  };
  using Runs = std::span<const Run>;

  // Throws INVALID_ARGUMENT for a volume whose voxels cannot be counted in 31 bits.
  static void RequireCountable(const Index3& size);
  static int64_t ScratchBytes(const Index3& size, int threads);

  // Neighbours differ along at most `connectivity` axes. A part weighs the sum of what `weigh` says
  // of its runs, which must be no more than their lengths.
  Components(const Team& team, const Index3& size, int connectivity, GroupsOfRow groups,
             const std::function<int32_t(int64_t plane, const Run&)>& weigh, std::byte* scratch);

  // Calls visit(plane, its runs) for each plane, on many threads.
  void ForEachPlane(const std::function<void(int64_t plane, Runs runs)>& visit) const;

  // A part is known by the number of its first run.
  int32_t PartOf(const Run& run) const;
  int32_t WeightOf(int32_t part) const;

 private:
  // Each thread has room for the runs of two planes.
  Runs FindRuns(int64_t plane, int thread, int slot) const;
  void JoinRows(Runs later, Runs earlier, int rows_apart, int reach);
  int32_t Root(int32_t run);
  void Join(int32_t a, int32_t b);

  Team team_;
  Index3 size_;
  GroupsOfRow groups_;
  int32_t* first_runs_;  // Of each plane.
  // An earlier run of the same part. For its first run, in the end, -1 minus the part's weight.
  int32_t* links_;
  std::byte* runs_;
  std::byte* rows_;
};

}  // namespace cuboid::scan
