// The last stage of every FP32 kernel, which applies the epilogue and stores the result, and the
// kernels that reduce a volume's voxels or channels.
#pragma once

#include <cstdint>

#include "kernels/simd/activation.h"
#include "kernels/simd/isa.h"

namespace cuboid {

template <typename T>
struct Voxels {
  T* data = nullptr;
  int64_t stride = 0;
};

// One plane of a result, and the epilogue for it. Absent operands are null.
struct OutputPlane {
  Voxels<float> output;
  Voxels<const float> residual;
  Voxels<const float> late_residual;
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* slope = nullptr;
  Activation activation;
  // Store past the caches. Every voxel must then be whole, aligned cache lines.
  bool streaming = false;
};

// Values for some channels of some voxels of a plane.
struct Sums {
  Voxels<const float> values;
  int64_t count = 0;
  // Each voxel's index in the plane, or -1 to skip it. If null, they follow from `first_voxel`.
  const int64_t* voxels = nullptr;
  int64_t first_voxel = 0;
  int64_t first_channel = 0;
  int64_t channels = 0;
  // For values that are not in the cache yet: how far ahead to fetch them.
  int64_t voxels_ahead = 0;
};

// Each channel's sum and sum of squares over some voxels.
struct Moments {
  double* sums = nullptr;
  double* squares = nullptr;
};

struct PointwiseKernels {
  int lanes;

  void (*finish)(const OutputPlane& plane, const Sums& sums);

  void (*add_moments)(Voxels<const float> input, int64_t count, int64_t channels,
                      const Moments& moments);

  // The first largest channel of each voxel, or its first NaN.
  void (*argmax)(Voxels<const float> input, int64_t count, int64_t channels, uint16_t* indices);

  template <Isa>
  static const PointwiseKernels& Compiled();
};

}  // namespace cuboid
