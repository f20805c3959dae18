#include "kernels/ops/conv/interpolation.h"

#include <cmath>
#include <vector>

#include "kernels/simd/winograd.h"

namespace cuboid {
namespace {

using Eigen::MatrixXd;

// The last point is infinity.
std::vector<double> FinitePoints(int64_t points) {
  if (points == 6) return {0, kNearPoint, -kNearPoint, kFarPoint, -kFarPoint};
  std::vector<double> finite = {0, 1, -1, 2, -2, 0.5, -0.5};
  finite.resize(points - 1);
  return finite;
}

Interpolation InterpolateUnstrided(int64_t outputs, int64_t taps) {
  const int64_t points = outputs + taps - 1;
  const MatrixXd identity = MatrixXd::Identity(points, points);
  if (taps == 1) return {MatrixXd::Ones(points, 1), identity, identity};
  if (outputs == 1) return {identity, identity, MatrixXd::Ones(1, points)};
  const std::vector<double> finite = FinitePoints(points);
  Interpolation result = {MatrixXd::Zero(points, taps), MatrixXd::Zero(points, points),
                          MatrixXd::Zero(outputs, points)};
  for (int64_t p = 0; p < points; ++p) {
    // The coefficients of the polynomial that vanishes at the other points, and its value here.
    auto polynomial = result.from_inputs.row(p);
    polynomial[0] = 1;
    double value = 1;
    for (int64_t q = 0; q + 1 < points; ++q) {
      if (q == p) continue;
      for (int64_t k = points - 1; k >= 0; --k) {
        polynomial[k] = (k > 0 ? polynomial[k - 1] : 0) - finite[q] * polynomial[k];
      }
      if (p + 1 < points) value *= finite[p] - finite[q];
    }
    if (p + 1 == points) break;
    for (int k = 0; k < taps; ++k) result.from_taps(p, k) = std::pow(finite[p], k) / value;
    for (int i = 0; i < outputs; ++i) result.to_outputs(i, p) = std::pow(finite[p], i);
  }
  result.from_taps(points - 1, taps - 1) = 1;
  result.to_outputs(outputs - 1, points - 1) = 1;
  return result;
}

}  // namespace

Interpolation Interpolate(int64_t outputs, int64_t taps, int64_t stride) {
  const int64_t points = (outputs - 1) * stride + taps;
  Interpolation all = {MatrixXd::Zero(points, taps), MatrixXd::Zero(points, points),
                       MatrixXd::Zero(outputs, points)};
  for (int64_t phase = 0; phase < stride; ++phase) {
    const auto own_taps = Eigen::seq(phase, taps - 1, stride);
    const auto own_points = Eigen::seq(phase, points - 1, stride);
    const Interpolation own = InterpolateUnstrided(outputs, CeilDiv(taps - phase, stride));
    all.from_taps(own_points, own_taps) = own.from_taps;
    all.from_inputs(own_points, own_points) = own.from_inputs;
    all.to_outputs(Eigen::all, own_points) = own.to_outputs;
  }
  return all;
}

}  // namespace cuboid
