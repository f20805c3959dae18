#include "client/formats/geometry.h"

#include <cstddef>

namespace cuboid::client {
namespace {

Affine Compose(const Affine& affine, const GridMap& map) {
  Affine result = affine;
  for (size_t row = 0; row < 3; ++row) {
    for (size_t axis = 0; axis < 3; ++axis) {
      result[row][axis] = affine[row][map[axis].source] * map[axis].step;
      result[row][3] += affine[row][map[axis].source] * map[axis].start;
    }
  }
  return result;
}

}  // namespace

Geometry Geometry::Resampled(const GridMap& map) const {
  Geometry result = *this;
  result.qform = Compose(qform, map);
  result.sform = Compose(sform, map);
  for (size_t axis = 0; axis < 3; ++axis) {
    result.voxel_size[axis] = voxel_size[map[axis].source] * map[axis].step;
  }
  return result;
}

}  // namespace cuboid::client
