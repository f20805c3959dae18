// Applies the epilogue to a tile of results while they are in registers, and stores them.
#pragma once

#include "kernels/base/shape.h"
#include "kernels/simd/activation_math.h"
#include "kernels/simd/finish.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

// The rarer activations go through memory to Finish, which keeps each tile's code small.
HWY_INLINE bool FinishesInRegisters(const OutputPlane& plane) {
  return plane.activation.kind <= Activation::Kind::kLeakyRelu ||
         plane.activation.kind == Activation::Kind::kGelu;
}

// Vector `v` of a voxel's kVectors, of which the last has `last_lanes`.
template <int kVectors>
HWY_INLINE Vector LoadChannels(const float* from, int64_t v, int64_t last_lanes) {
  from += v * kLanes;
  return v + 1 < kVectors || last_lanes == kLanes ? LoadVector(from) : LoadFirst(from, last_lanes);
}

template <int kVoxels, int kVectors>
HWY_INLINE void AddResidual(Voxels<const float> residual, const int64_t* voxels, Range channels,
                            Vector (&sum)[kVoxels][kVectors]) {
  if (!residual.data) return;
  const int64_t last_lanes = channels.size() - int64_t{kVectors - 1} * kLanes;
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    const float* from = residual.data + voxels[m] * residual.stride + channels.begin;
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
      sum[m][v] += LoadChannels<kVectors>(from, v, last_lanes);
    }
  }
}

template <int kVoxels, int kVectors>
HWY_INLINE void Spill(const Vector (&sum)[kVoxels][kVectors], float* to) {
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v, to += kLanes) StoreVector(sum[m][v], to);
  }
}

template <int kVoxels, int kVectors>
HWY_INLINE void ActivateTile(const Activation& activation, Vector (&sum)[kVoxels][kVectors]) {
  if (activation.kind == Activation::Kind::kRelu) {
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] = AtLeast(sum[m][v], 0);
    }
  } else if (activation.kind == Activation::Kind::kLeakyRelu) {
    const Vector slope = Splat(activation.alpha);
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
        sum[m][v] = Activate<Activation::Kind::kLeakyRelu>(sum[m][v], slope, 0, 0);
      }
    }
  } else if (activation.kind == Activation::Kind::kGelu) {
    HWY_ALIGN float values[kVoxels * kVectors * kLanes];
    Spill(sum, values);
    GeluInPlace(values, kVoxels * kVectors);
    const float* from = values;
    CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v, from += kLanes) sum[m][v] = LoadVector(from);
    }
  }
}

template <bool kStreaming, int kVoxels, int kVectors>
HWY_INLINE void StoreTile(Voxels<float> output, const int64_t* voxels, Range channels,
                          Vector (&sum)[kVoxels][kVectors]) {
  const int64_t last_lanes = channels.size() - int64_t{kVectors - 1} * kLanes;
  CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
    float* to = output.data + voxels[m] * output.stride + channels.begin;
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v, to += kLanes) {
      if (kStreaming) {
        hn::Stream(sum[m][v], kFloats, to);
      } else if (v + 1 < kVectors || last_lanes == kLanes) {
        StoreVector(sum[m][v], to);
      } else {
        StoreFirst(sum[m][v], to, last_lanes);
      }
    }
  }
}

// For any epilogue, and the first `count` voxels.
template <int kVoxels, int kVectors>
HWY_INLINE void FinishInMemory(const OutputPlane& plane, const int64_t* voxels, int64_t count,
                               Range channels, Vector (&sum)[kVoxels][kVectors]) {
  HWY_ALIGN float values[kVoxels * kVectors * kLanes];
  Spill(sum, values);
  Finish(plane,
         {{values, int64_t{kVectors} * kLanes}, count, voxels, 0, channels.begin, channels.size()});
}

// Needs FinishesInRegisters(plane). `voxels` are indices in the plane.
template <int kVoxels, int kVectors>
HWY_INLINE void FinishInRegisters(const OutputPlane& plane, const int64_t* voxels, Range channels,
                                  Vector (&sum)[kVoxels][kVectors]) {
  if (plane.scale || plane.shift) {
    const int64_t last_lanes = channels.size() - int64_t{kVectors - 1} * kLanes;
    CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vector scale = plane.scale
                               ? LoadChannels<kVectors>(plane.scale + channels.begin, v, last_lanes)
                               : Splat(1);
      const Vector shift = plane.shift
                               ? LoadChannels<kVectors>(plane.shift + channels.begin, v, last_lanes)
                               : Zeros();
      CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
        sum[m][v] = hn::MulAdd(sum[m][v], scale, shift);
      }
    }
  }
  AddResidual(plane.residual, voxels, channels, sum);
  ActivateTile(plane.activation, sum);
  AddResidual(plane.late_residual, voxels, channels, sum);
  if (plane.streaming) return StoreTile<true>(plane.output, voxels, channels, sum);
  StoreTile<false>(plane.output, voxels, channels, sum);
}

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
