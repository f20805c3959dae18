#include "kernels/ops/matmul/dense.h"

#include <array>

#include "kernels/ops/conv/conv.h"

namespace cuboid {

TensorSpec op::Dense::Output(Specs inputs) const {
  const Shape& weights = inputs[1].shape;
  const int64_t columns = weights[weights.size() - (transposed ? 2 : 1)];
  return WithLength(inputs[0], inputs[0].rank() - 1, columns);
}

OperatorPtr op::Dense::Choose(const Target& target, Specs inputs) const {
  const Shape& rows = inputs[0].shape;
  const Shape& weights = inputs[1].shape;
  // The planes stay what they are, each as one long row of voxels.
  const bool has_planes = rows.size() == 5;
  const Shape volume = {has_planes ? rows[0] : 1, has_planes ? rows[1] : 1, 1, VoxelsPerPlane(rows),
                        rows.back()};
  const Shape filter = {1, 1, 1, weights[weights.size() - 2], weights.back()};
  ConvOptions options = {.algorithm = ConvOptions::Algorithm::kDirect};
  if (transposed) options.filter_axes = {0, 1, 2, 4, 3};
  return Conv{options}.Choose(
      target, std::array{TensorSpec{DataType::kFp32, volume}, TensorSpec{DataType::kFp32, filter}});
}

double op::Dense::Flops(Specs inputs) const {
  return 2 * static_cast<double>(Output(inputs).elements()) *
         static_cast<double>(inputs[0].shape.back());
}

}  // namespace cuboid
