#include "client/cli/result_layout.h"

#include <algorithm>
#include <cmath>

namespace cuboid::client {
namespace {

using Axes3 = std::array<int64_t, 3>;

Axes3 SpatialSizes(const Shape& shape, const AxisRoles& roles) {
  return {shape[roles.spatial[0]], shape[roles.spatial[1]], shape[roles.spatial[2]]};
}

// The amount before `axis` in a list of (before, after) pairs.
double Before(const Shape& pairs, size_t axis) {
  return pairs.size() == 6 ? static_cast<double>(pairs[2 * axis]) : 0;
}

// Each output voxel lies at the centre of its window. In a transposed convolution, each input does.
GridMap WindowGrid(const Job& job, const Axes3& input, const Axes3& output) {
  const Parameters& parameters = job.parameters();
  Axes3 taps = parameters.ThreeAxes("window", {1, 1, 1});
  if (const TensorSpec* filter = job.InputSpec("filter")) {
    const Shape sizes = Layout(parameters.filter_format(), 3).SizesOf(filter->shape).spatial;
    std::copy(sizes.begin(), sizes.end(), taps.begin());
  }
  const Axes3 strides = parameters.ThreeAxes("strides", job.is_pooling() ? taps : Axes3{1, 1, 1});
  const Axes3 dilations = parameters.ThreeAxes("dilations", {1, 1, 1});
  const std::string padding = parameters.Word("padding");
  const bool same = padding == "same" || (padding.empty() && job.is_convolution());
  const bool transposed = job.Is("conv3d_transpose");

  GridMap map = kSameGrid;
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t span = (taps[axis] - 1) * dilations[axis] + 1;
    const int64_t same_padding =
        transposed ? span - strides[axis] : (output[axis] - 1) * strides[axis] + span - input[axis];
    const double before = same ? std::floor(std::max(static_cast<double>(same_padding), 0.0) / 2)
                               : Before(parameters.Integers("padding"), axis);
    const double centre = static_cast<double>(span - 1) / 2 - before;
    const auto stride = static_cast<double>(strides[axis]);
    map[axis].step = transposed ? 1 / stride : stride;
    map[axis].start = transposed ? -centre / stride : centre;
  }
  return map;
}

// Space-to-batch makes several shifted grids, and this is the first.
GridMap BlockGrid(const Job& job) {
  const Axes3 block = job.parameters().ThreeAxes("block_shape", {1, 1, 1});
  GridMap map = kSameGrid;
  for (size_t axis = 0; axis < 3; ++axis) {
    const auto size = static_cast<double>(block[axis]);
    const bool to_batch = job.Is("space_to_batch");
    map[axis].step = to_batch ? size : 1 / size;
    map[axis].start = to_batch ? -Before(job.parameters().Integers("paddings"), axis)
                               : Before(job.parameters().Integers("crops"), axis) / size;
  }
  return map;
}

// A model does not say where its outputs lie, so they are taken to span its input.
GridMap SameFieldOfView(const Axes3& input, const Axes3& output) {
  GridMap map = kSameGrid;
  for (size_t axis = 0; axis < 3; ++axis) {
    map[axis].step = static_cast<double>(input[axis]) / static_cast<double>(output[axis]);
    map[axis].start = (map[axis].step - 1) / 2;
  }
  return map;
}

// Nothing, if the permutation mixes space with other axes.
std::optional<GridMap> TransposedGrid(const Job& job, int rank) {
  const Shape perm = job.parameters().Integers("perm");
  if (rank < 3) return std::nullopt;
  GridMap map;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t source = std::ssize(perm) == rank ? (perm[axis] + rank) % rank : rank - 1 - axis;
    if (source >= 3) return std::nullopt;
    map[axis].source = static_cast<int>(source);
  }
  return map;
}

}  // namespace

ResultLayout LayOutResult(const Job& job, const Shape& result) {
  const Placement& main = job.main();
  const Shape& input = main.volume.array.shape;
  const int rank = static_cast<int>(result.size());
  ResultLayout layout{IdentityOrder(rank), IdentityOrder(rank)};
  // A result of another rank, such as a classifier's scores, shares only the batch axis.
  std::erase_if(layout.npy_axes, [&](int axis) {
    return result[axis] == 1 && (result.size() == input.size() || axis == 0) &&
           std::count(main.added_axes.begin(), main.added_axes.end(), axis) > 0;
  });

  std::optional<AxisRoles> roles = result.size() == input.size() ? main.roles : std::nullopt;
  // A network that ends in ArgMax may drop its channel axis.
  if (!job.is_operator() && main.roles && rank == 4) roles = AxisRoles{0, {1, 2, 3}};

  std::optional<GridMap> grid;
  if (roles && main.roles) {
    layout.nifti_axes.assign(roles->spatial.begin(), roles->spatial.end());
    for (const int axis : {roles->batch, roles->channel}) {
      if (axis >= 0 && result[axis] != 1) layout.nifti_axes.push_back(axis);
    }
    const Axes3 from = SpatialSizes(input, *main.roles);
    const Axes3 to = SpatialSizes(result, *roles);
    if (job.is_convolution() || job.is_pooling()) {
      grid = WindowGrid(job, from, to);
    } else {
      grid = job.is_operator() ? BlockGrid(job) : SameFieldOfView(from, to);
    }
    layout.is_volume = true;
  } else {
    layout.nifti_axes = layout.npy_axes;
    if (job.Is("transpose")) grid = TransposedGrid(job, rank);
    if (!job.is_operator() && result == input && rank >= 3) grid = kSameGrid;
    layout.is_volume = grid && (main.volume.geometry || rank == 3);
  }
  if (grid && main.volume.geometry) layout.geometry = main.volume.geometry->Resampled(*grid);
  return layout;
}

}  // namespace cuboid::client
