// Which axes of a result go where in a file, and where its voxels lie in space.
#pragma once

#include <optional>
#include <vector>

#include "client/cli/prepared_request.h"
#include "client/formats/geometry.h"

namespace cuboid::client {

// Both orders list axes of the result. An axis that is left out has length 1.
struct ResultLayout {
  // As sent, less the axes that were added to the input and still have length 1.
  AxisOrder npy_axes;
  // Space first, then the batch and the channels if there are several.
  AxisOrder nifti_axes;
  // Whether the first three of nifti_axes are space.
  bool is_volume = false;
  // Where those lie on the grid of the input, and in space, as far as that is known.
  std::optional<GridMap> grid;
  std::optional<Geometry> geometry;
  // The server gave no grid for a volume of another size than the input.
  bool grid_is_assumed = false;
};

// For a request that the server has accepted. `reported` is the grid that it gave for the result.
ResultLayout LayOutResult(const PreparedRequest& prepared, const Shape& result,
                          const std::vector<GridAxis>& reported);

}  // namespace cuboid::client
