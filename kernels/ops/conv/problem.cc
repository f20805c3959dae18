#include "kernels/ops/conv/problem.h"

#include "kernels/base/status.h"

namespace cuboid {

ConvProblem ConvProblem::Check(const TensorSpec& input, const TensorSpec& filter,
                               const ConvOptions& options) {
  Require(filter.rank() == 5 && filter.elements() > 0,
          "the filter must have rank 5 and no empty axis, but has the shape ", filter.shape);
  const Shape sizes = Permute(filter.shape, options.filter_axes);
  const Shape strides = Permute(DenseStrides(filter.shape), options.filter_axes);
  const int64_t groups = options.groups;
  ConvProblem problem = {
      .geometry = StencilGeometry::Plan(input.shape, {sizes[0], sizes[1], sizes[2]},
                                        options.stencil, "filter"),
      .type = input.type,
      .groups = groups,
      .inputs = sizes[3],
      .outputs = sizes[4],
      .tap_strides = {strides[0], strides[1], strides[2]},
      .input_stride = strides[3],
      .output_stride = strides[4]};

  const int64_t channels = input.shape[4];
  Require(groups > 0 && channels % groups == 0, "groups is ", groups,
          ", but must be positive and divide the input's ", channels, " channels");
  if (options.stencil.transposed && sizes[3] == channels) {
    problem.inputs /= groups;
    problem.group_stride = problem.inputs * problem.input_stride;
  } else {
    Require(sizes[3] == channels / groups, "the filter takes ", sizes[3],
            " input channels, but the input has ", channels / groups,
            groups > 1 ? " channels in each group" : " channels");
    Require(sizes[4] % groups == 0, "groups is ", groups, ", but must divide the filter's ",
            sizes[4], " output channels");
    problem.outputs /= groups;
    problem.group_stride = problem.outputs * problem.output_stride;
  }
  problem.Output().bytes();
  return problem;
}

double ConvProblem::OutputVoxels() const {
  double voxels = 1;
  for (const StencilAxis& axis : geometry.axes) voxels *= static_cast<double>(axis.output);
  return voxels;
}

double ConvProblem::TapsPerOutput() const {
  double taps = 1;
  for (const StencilAxis& axis : geometry.axes) {
    taps *= static_cast<double>(axis.taps) / static_cast<double>(axis.transposed ? axis.stride : 1);
  }
  return taps;
}

int64_t ConvProblem::TapOffset(int64_t tap) const {
  int64_t offset = 0;
  for (size_t axis = 3; axis-- > 0; tap /= geometry.axes[axis].taps) {
    offset += tap % geometry.axes[axis].taps * tap_strides[axis];
  }
  return offset;
}

std::string ConvProblem::PackingKey(std::string_view algorithm) const {
  std::string key(algorithm);
  for (const int64_t value : {geometry.axes[0].taps, geometry.axes[1].taps, geometry.axes[2].taps,
                              groups, inputs, outputs, tap_strides[0], tap_strides[1],
                              tap_strides[2], group_stride, input_stride, output_stride}) {
    key += ' ';
    key += std::to_string(value);
  }
  return key;
}

}  // namespace cuboid
