#include "kernels/ops/conv/conv_fp64.h"

#include <Eigen/Core>

#include "kernels/ops/conv/problem.h"
#include "kernels/ops/stencil/region_fp64.h"

namespace cuboid {
namespace {

class ConvFp64 : public StencilOperator {
 public:
  ConvFp64(const Machine& machine, const ConvProblem& problem, bool relu)
      : StencilOperator(machine, problem.geometry, problem.Output(), 1,
                        problem.TapsPerOutput() *
                            static_cast<double>(problem.groups * problem.inputs * problem.outputs)),
        problem_(problem),
        relu_(relu) {}

  std::string algorithm() const override { return "direct FP64"; }

  // The bias is read as a plain array.
  bool TakesVoxelStrides() const override { return false; }

  std::optional<Packing> packing() const override {
    const int64_t count = geometry().taps() * problem_.groups * problem_.inputs * problem_.outputs;
    return Packing{1, count * int64_t{sizeof(double)}, problem_.PackingKey("fp64")};
  }

  // As [tap][group][input][output].
  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    const ConvProblem& p = problem_;
    ParallelFor(team, geometry().taps() * p.groups, [&](int64_t task, int) {
      const double* from = reinterpret_cast<const double*>(weights) + p.TapOffset(task / p.groups) +
                           task % p.groups * p.group_stride;
      double* to = reinterpret_cast<double*>(packed) + task * p.inputs * p.outputs;
      for (int64_t i = 0; i < p.inputs; ++i) {
        for (int64_t o = 0; o < p.outputs; ++o)
          *to++ = from[i * p.input_stride + o * p.output_stride];
      }
    });
  }

 private:
  void RunRegion(const RunArguments& arguments, const StencilBlock& block,
                 const StencilRegion& region, int64_t input_offset) const override {
    const auto* weights = reinterpret_cast<const double*>(arguments.packed_weights);
    const int64_t channels = problem_.groups * problem_.outputs;
    ForEachVoxel(arguments, block, region, input_offset, [&](const double* from, double* to) {
      auto sums = Eigen::ArrayXd::Map(to, channels);
      sums = 0;
      ForEachTap(region, [&](int64_t tap, int64_t offset) {
        AddTap(weights + tap * problem_.inputs * channels, from + offset, to);
      });
      if (arguments.inputs.size() > 2) {
        sums += Eigen::ArrayXd::Map(arguments.inputs[2].at<const double>(0), channels);
      }
      if (relu_) sums = (sums < 0).select(0, sums);
    });
  }

  void AddTap(const double* weights, const double* from, double* to) const {
    const auto [groups, inputs, outputs] =
        std::array{problem_.groups, problem_.inputs, problem_.outputs};
    if (inputs == 1 && outputs == 1) {
      Eigen::ArrayXd::Map(to, groups) +=
          Eigen::ArrayXd::Map(weights, groups) * Eigen::ArrayXd::Map(from, groups);
      return;
    }
    for (int64_t group = 0; group < groups; ++group) {
      Eigen::VectorXd::Map(to + group * outputs, outputs).noalias() +=
          Eigen::MatrixXd::Map(weights + group * inputs * outputs, outputs, inputs) *
          Eigen::VectorXd::Map(from + group * inputs, inputs);
    }
  }

  ConvProblem problem_;
  bool relu_;
};

}  // namespace

OperatorPtr PlanConvFp64(const Machine& machine, const ConvProblem& problem, bool relu) {
  return std::make_shared<ConvFp64>(machine, problem, relu);
}

}  // namespace cuboid
