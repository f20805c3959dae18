// Describes one plane of an operator's FP32 result to the kernels that store it.
#pragma once

#include <cstdint>

#include "kernels/ops/operator.h"
#include "kernels/simd/pointwise.h"

namespace cuboid {

OutputPlane OutputPlaneOf(const RunArguments& arguments, const Shape& output, int64_t plane);

inline Voxels<const float> VoxelsOf(const Planes& planes, int64_t plane, int64_t first_voxel = 0) {
  return {planes.at<const float>(plane) + first_voxel * planes.voxel_stride, planes.voxel_stride};
}

// One of a plane's parts, in a tensor of moments or tallies.
inline Moments MomentsOf(const Planes& tensor, int64_t plane, int64_t part, int64_t channels) {
  double* sums = tensor.at<double>(plane) + part * 2 * channels;
  return {sums, sums + channels};
}

inline Moments ClearedMoments(const Planes& tensor, int64_t plane, int64_t part, int64_t channels) {
  const Moments moments = MomentsOf(tensor, plane, part, channels);
  std::fill_n(moments.sums, 2 * channels, 0.0);
  return moments;
}

}  // namespace cuboid
