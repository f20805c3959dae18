// A convolution with its sizes checked: what every algorithm is planned from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/ops/conv/conv.h"

namespace cuboid {

struct ConvProblem {
  StencilGeometry geometry;
  DataType type = DataType::kFp32;
  int64_t groups = 1;
  // Channels of one group.
  int64_t inputs = 1;
  int64_t outputs = 1;
  // Within the caller's filter, in elements.
  Axes3 tap_strides = {};
  int64_t group_stride = 0;
  int64_t input_stride = 0;
  int64_t output_stride = 0;
  Precision precision = Precision::kExact;
  // As in op::Conv. Only Winograd takes it.
  std::optional<float> input_slope;

  static ConvProblem Check(const TensorSpec& input, const TensorSpec& filter,
                           const ConvOptions& options);

  TensorSpec Output() const { return {type, geometry.OutputShape(groups * outputs)}; }
  bool IsDepthwise() const { return groups > 1 && inputs == 1 && outputs == 1; }
  // Of one batch entry: the choice of algorithm, and so the result, ignores the rest of the batch.
  double OutputVoxels() const;
  // How many taps an output voxel has on average, were there no padding.
  double TapsPerOutput() const;

  // Taps are numbered in row-major order.
  int64_t TapOffset(int64_t tap) const;
  // Tells apart all that a packed filter's bytes depend on, given what the algorithm adds.
  std::string PackingKey(std::string_view algorithm) const;
};

}  // namespace cuboid
