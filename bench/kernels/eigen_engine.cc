#define EIGEN_USE_THREADS
#include <unsupported/Eigen/CXX11/Tensor>

#include "bench/kernels/engines.h"

namespace cuboid::bench {

std::optional<Prepared> PrepareEigen(Problem& problem, Isa /*isa*/, int threads) {
  const Workload& w = problem.workload;
  if (!w.is_convolution() || w.groups > 1 || w.stencil.transposed ||
      w.stencil.dilations != Axes3{1, 1, 1}) {
    return std::nullopt;
  }
  const auto pool = std::make_shared<Eigen::ThreadPool>(threads);
  const auto convolve = [&problem, &w, pool, threads] {
    // Column-major, so every list of axes is reversed.
    const Shape& in = w.input.shape;
    const Shape& taps = w.filter.shape;
    const Axes3& strides = w.stencil.strides;
    const Axes3& pads = w.stencil.padding.before;
    const Eigen::array<Eigen::Index, 2> patches = {w.filter.elements() / taps[4],
                                                   w.output.elements() / taps[4]};
    const Eigen::TensorMap<Eigen::Tensor<float, 5>> input(problem.input.values<float>().data(),
                                                          in[4], in[3], in[2], in[1], in[0]);
    const Eigen::TensorMap<Eigen::Tensor<float, 2>> filter(problem.filter->values<float>().data(),
                                                           taps[4], patches[0]);
    Eigen::TensorMap<Eigen::Tensor<float, 2>> output(problem.output.values<float>().data(), taps[4],
                                                     patches[1]);
    const Eigen::array<Eigen::IndexPair<Eigen::Index>, 1> summed = {{{1, 0}}};
    const Eigen::ThreadPoolDevice device(pool.get(), threads);
    output.device(device) = filter.contract(
        input
            .extract_volume_patches(taps[2], taps[1], taps[0], strides[2], strides[1], strides[0],
                                    1, 1, 1, pads[2], pads[2], pads[1], pads[1], pads[0], pads[0])
            .reshape(patches),
        summed);
  };
  return Prepared{[convolve] { return Milliseconds(convolve); }, [] {}};
}

}  // namespace cuboid::bench
