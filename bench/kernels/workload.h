// One entry of workloads.json, with seeded inputs and a check for results.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/base/tensor.h"
#include "kernels/ops/stencil/geometry.h"

namespace cuboid::bench {

struct Workload {
  std::string name;
  std::string op;
  // For a convolution: NDHWC and DHWIO, with I counting one group.
  TensorSpec input;
  TensorSpec filter;
  TensorSpec output;
  StencilOptions stencil;
  int64_t groups = 1;
  Shape perm;
  Shape block_shape;
  Shape paddings;

  bool is_convolution() const { return filter.rank() > 0; }
  double DirectFlops() const;
};

std::vector<Workload> ReadWorkloads(const std::string& path);

struct Problem {
  explicit Problem(const Workload& workload);

  // At a few thousand sampled elements, the largest error over the largest exact value.
  double Error() const;

  Workload workload;
  Tensor input;
  std::shared_ptr<Tensor> filter;
  Tensor output;
};

}  // namespace cuboid::bench
