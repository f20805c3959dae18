// The matrices of Winograd's algorithm along one axis.
#pragma once

#include <Eigen/Core>
#include <cstdint>

namespace cuboid {

// outputs = to_outputs * ((from_taps * taps) times, point by point, (from_inputs * inputs)).
// There are as many points as inputs.
struct Interpolation {
  Eigen::MatrixXd from_taps;
  Eigen::MatrixXd from_inputs;
  Eigen::MatrixXd to_outputs;
};

// A strided filter is the sum of `stride` plain ones, on interleaved taps, inputs and points. Each
// of them may have up to kMaxAxisPoints points.
Interpolation Interpolate(int64_t outputs, int64_t taps, int64_t stride = 1);

}  // namespace cuboid
