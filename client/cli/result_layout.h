// Which axes of a result go where in a file, and where its voxels lie in space.
#pragma once

#include <optional>

#include "client/cli/job.h"
#include "client/formats/geometry.h"

namespace cuboid::client {

// Both orders list axes of the result. An axis that is left out has length 1.
struct ResultLayout {
  // As sent, less the axes that were added to the input and still have length 1.
  AxisOrder npy_axes;
  // Space first, then the batch and the channels if there are several.
  AxisOrder nifti_axes;
  // Of the first three of nifti_axes.
  Geometry geometry;
  bool is_volume = false;
};

// For a request that the server has accepted, so that its parameters make sense.
ResultLayout LayOutResult(const Job& job, const Shape& result);

}  // namespace cuboid::client
