#include "kernels/ops/normalize/group_norm.h"

#include <Eigen/Core>
#include <cmath>

#include "kernels/base/status.h"
#include "kernels/ops/loops/output_plane.h"

namespace cuboid {
namespace {

// Fixed by the shape, so that the order of the sums does not depend on the team.
int64_t PartsPerPlane(const Shape& volume) {
  constexpr int64_t kPartElements = int64_t{1} << 16;
  return std::clamp<int64_t>(VoxelsPerPlane(volume) * volume[4] / kPartElements, 1, 64);
}

class MomentsKernel : public PlanewiseOperator {
 public:
  MomentsKernel(const Machine& machine, const Shape& volume)
      : PlanewiseOperator(MomentsSpec(volume)),
        voxels_(VoxelsPerPlane(volume)),
        kernels_(KernelsFor<PointwiseKernels>(machine.isa)) {}

  void Run(const RunArguments& arguments) const override {
    const int64_t parts = output().shape[2];
    const int64_t channels = output().shape[4];
    ParallelFor(arguments.team, arguments.planes.size() * parts, [&](int64_t task, int) {
      const int64_t plane = arguments.planes.begin + task / parts;
      const Range voxels = EvenPart(voxels_, parts, task % parts);
      kernels_.add_moments(VoxelsOf(arguments.inputs[0], plane, voxels.begin), voxels.size(),
                           channels,
                           ClearedMoments(arguments.output, plane, task % parts, channels));
    });
  }

 private:
  int64_t voxels_;
  const PointwiseKernels& kernels_;
};

class TalliedMomentsKernel : public PlanewiseOperator {
 public:
  TalliedMomentsKernel(const Shape& volume, const TallyLayout& layout)
      : PlanewiseOperator(MomentsSpec(volume)), layout_(layout) {}

  std::string algorithm() const override { return "from tallies"; }

  void Run(const RunArguments& arguments) const override {
    const Shape& shape = output().shape;
    const int64_t parts = shape[2];
    const int64_t length = 2 * shape[4];
    ParallelFor(arguments.team, arguments.planes.size() * parts, [&](int64_t task, int) {
      const int64_t plane = arguments.planes.begin + task / parts;
      double* total = ClearedMoments(arguments.output, plane, task % parts, shape[4]).sums;
      if (plane % shape[1] % layout_.plane_step != 0) return;
      const Range own = EvenPart(layout_.count, parts, task % parts);
      const double* tallies = arguments.inputs[0].at<const double>(plane) + own.begin * length;
      for (int64_t i = 0; i < own.size(); ++i, tallies += length) {
        Eigen::ArrayXd::Map(total, length) += Eigen::ArrayXd::Map(tallies, length);
      }
    });
  }

 private:
  TallyLayout layout_;
};

class FactorKernel : public Operator {
 public:
  FactorKernel(const Shape& volume, int64_t groups, float epsilon, op::NormFactor::Which factor)
      : Operator({DataType::kFp32, {volume[0], volume[4]}}),
        parts_(volume[1] * PartsPerPlane(volume)),
        voxels_(volume[1] * VoxelsPerPlane(volume)),
        group_size_(volume[4] / groups),
        epsilon_(epsilon),
        factor_(factor) {}

  void Run(const RunArguments& arguments) const override {
    const int64_t channels = output().shape[1];
    const auto count = static_cast<double>(voxels_ * group_size_);
    for (int64_t first = 0; first < output().elements(); first += group_size_) {
      const double* moments = arguments.inputs[0].at<const double>(0) +
                              first / channels * parts_ * 2 * channels + first % channels;
      double sum = 0;
      double squares = 0;
      for (int64_t part = 0; part < parts_; ++part) {
        for (int64_t c = 0; c < group_size_; ++c) {
          sum += moments[part * 2 * channels + c];
          squares += moments[(part * 2 + 1) * channels + c];
        }
      }
      const double mean = sum / count;
      // The shift is to cancel the mean times the scale as it will be applied, in FP32.
      const double scale = static_cast<float>(
          1 / std::sqrt(std::max(squares / count - mean * mean, 0.0) + epsilon_));
      std::fill_n(
          arguments.output.at<float>(0) + first, group_size_,
          static_cast<float>(factor_ == op::NormFactor::Which::kScale ? scale : -mean * scale));
    }
  }

 private:
  int64_t parts_;
  int64_t voxels_;
  int64_t group_size_;
  double epsilon_;
  op::NormFactor::Which factor_;
};

}  // namespace

TensorSpec MomentsSpec(const Shape& volume) {
  return {DataType::kFp64, {volume[0], volume[1], PartsPerPlane(volume), 2, volume[4]}};
}

OperatorPtr PlanMomentsFromTallies(const Shape& volume, const TallyLayout& layout) {
  return std::make_shared<TalliedMomentsKernel>(volume, layout);
}

TensorSpec op::PlaneMoments::Output(Specs inputs) const {
  const TensorSpec& volume = inputs[0];
  Require(volume.type == DataType::kFp32 && volume.rank() == 5,
          "normalisation needs an FP32 volume, but has ", volume.type, volume.shape);
  return MomentsSpec(volume.shape);
}

OperatorPtr op::PlaneMoments::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<MomentsKernel>(target.machine, inputs[0].shape);
}

TensorSpec op::NormFactor::Output(Specs /*inputs*/) const {
  Require(groups > 0 && volume[4] % groups == 0, "the ", volume[4], " channels do not divide into ",
          groups, " groups");
  return {DataType::kFp32, {volume[0], volume[4]}};
}

OperatorPtr op::NormFactor::Choose(const Target& /*target*/, Specs /*inputs*/) const {
  return std::make_shared<FactorKernel>(volume, groups, epsilon, which);
}

}  // namespace cuboid
