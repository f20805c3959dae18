#include "client/cli/result_layout.h"

#include <algorithm>

namespace cuboid::client {
namespace {

using Axes3 = std::array<int64_t, 3>;

// The amount before `axis` in a list of (before, after) pairs.
double Before(const Shape& pairs, size_t axis) {
  return pairs.size() == 6 ? static_cast<double>(pairs[2 * axis]) : 0;
}

// The server gives no grid for the operators that only move voxels, so these two rules stay here.
// Space-to-batch makes several shifted grids, and this is the first.
GridMap BlockGrid(const PreparedRequest& prepared) {
  const Axes3 block = prepared.parameters().ThreeAxes("block_shape", {1, 1, 1});
  GridMap map = kSameGrid;
  for (size_t axis = 0; axis < 3; ++axis) {
    const auto size = static_cast<double>(block[axis]);
    const bool to_batch = prepared.Is("space_to_batch");
    map[axis].step = to_batch ? size : 1 / size;
    map[axis].start = to_batch ? -Before(prepared.parameters().Integers("paddings"), axis)
                               : Before(prepared.parameters().Integers("crops"), axis) / size;
  }
  return map;
}

// The guess where the server cannot tell.
GridMap SameFieldOfView(const Axes3& input, const Axes3& output) {
  GridMap map = kSameGrid;
  for (size_t axis = 0; axis < 3; ++axis) {
    map[axis].step = static_cast<double>(input[axis]) / static_cast<double>(output[axis]);
    map[axis].start = (map[axis].step - 1) / 2;
  }
  return map;
}

// Nothing, if the permutation mixes space with other axes.
std::optional<GridMap> TransposedGrid(const PreparedRequest& prepared, int rank) {
  const Shape perm = prepared.parameters().Integers("perm");
  if (rank < 3) return std::nullopt;
  GridMap map;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t source = std::ssize(perm) == rank ? (perm[axis] + rank) % rank : rank - 1 - axis;
    if (source >= 3) return std::nullopt;
    map[axis].source = static_cast<int>(source);
  }
  return map;
}

struct Space {
  std::array<int, 3> axes;  // Of the result.
  GridMap grid;
};

// The result's axes in the order of the input's. Nothing, unless each of those has one.
std::optional<Space> ReportedSpace(const std::vector<GridAxis>& reported, const AxisRoles& input) {
  Space space{};
  for (int axis = 0; axis < 3; ++axis) {
    const auto found = std::find_if(reported.begin(), reported.end(), [&](const GridAxis& entry) {
      return entry.input_axis == input.spatial[axis];
    });
    if (found == reported.end()) return std::nullopt;
    space.axes[axis] = found->axis;
    space.grid[axis] = {axis, found->step, found->start};
  }
  return space;
}

// Space first, then the batch and the channels, unless they have length 1.
AxisOrder SpaceFirst(const std::array<int, 3>& space, const Shape& result, const AxisRoles& input) {
  AxisOrder others = IdentityOrder(result.size());
  std::erase_if(others, [&](int axis) {
    return result[axis] == 1 || std::count(space.begin(), space.end(), axis) > 0;
  });
  if (input.batch > input.channel) std::reverse(others.begin(), others.end());
  others.insert(others.begin(), space.begin(), space.end());
  return others;
}

// For an input that was sent with batch and channel axes in known places.
void LayOutVolume(const PreparedRequest& prepared, const Shape& result,
                  const std::vector<GridAxis>& reported, ResultLayout& layout) {
  const Placement& input = prepared.grid_input();
  const Shape& sent = input.volume.array.shape;
  std::optional<Space> space = ReportedSpace(reported, *input.roles);
  if (!space) {
    // A network that ends in ArgMax may drop its channel axis.
    const bool dropped = !prepared.is_operator() && result.size() == 4;
    if (result.size() != sent.size() && !dropped) return;
    const AxisRoles roles = dropped ? AxisRoles{0, {1, 2, 3}} : *input.roles;
    const Axes3 from = SpatialSizes(sent, *input.roles);
    const Axes3 to = SpatialSizes(result, roles);
    if (prepared.Is("space_to_batch") || prepared.Is("batch_to_space")) {
      space = {roles.spatial, BlockGrid(prepared)};
    } else {
      space = {roles.spatial, SameFieldOfView(from, to)};
      layout.grid_is_assumed = from != to && input.volume.geometry;
    }
  }
  layout.nifti_axes = SpaceFirst(space->axes, result, *input.roles);
  layout.grid = space->grid;
  layout.is_volume = true;
  // A pipeline gets a NIfTI file's axes reversed, which a .npy result must not show.
  if (prepared.is_pipeline())
    std::copy(space->axes.begin(), space->axes.end(), layout.npy_axes.end() - 3);
}

}  // namespace

ResultLayout LayOutResult(const PreparedRequest& prepared, const Shape& result,
                          const std::vector<GridAxis>& reported) {
  const Placement& input = prepared.grid_input();
  const Shape& sent = input.volume.array.shape;
  const int rank = static_cast<int>(result.size());
  ResultLayout layout{IdentityOrder(rank)};
  // A result of another rank, such as a classifier's scores, shares only the batch axis.
  std::erase_if(layout.npy_axes, [&](int axis) {
    return result[axis] == 1 && (result.size() == sent.size() || axis == 0) &&
           std::count(input.added_axes.begin(), input.added_axes.end(), axis) > 0;
  });
  layout.nifti_axes = layout.npy_axes;

  if (input.roles) {
    LayOutVolume(prepared, result, reported, layout);
  } else {
    if (prepared.Is("transpose")) layout.grid = TransposedGrid(prepared, rank);
    if (!prepared.is_operator() && result == sent && rank >= 3) layout.grid = kSameGrid;
    layout.is_volume = layout.grid && (input.volume.geometry || rank == 3);
  }
  if (layout.grid && input.volume.geometry) {
    layout.geometry = input.volume.geometry->Resampled(*layout.grid);
  }
  return layout;
}

}  // namespace cuboid::client
