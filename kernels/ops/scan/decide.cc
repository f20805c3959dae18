#include "kernels/ops/scan/decide.h"

#include <cmath>
#include <limits>
#include <memory>

#include "kernels/base/status.h"
#include "kernels/ops/loops/voxel_loop.h"
#include "kernels/ops/scan/neighbor_operator.h"
#include "kernels/simd/blend_kernels.h"
#include "kernels/simd/pointwise.h"
#include "kernels/simd/resample_kernels.h"

namespace cuboid::scan {
namespace {

// Voxels that are decided in one call.
constexpr int64_t kBatch = 64;
constexpr int64_t kLineFloats = 16;
using Classes = std::array<uint16_t, kBatch>;

Classes Classify(const PointwiseKernels& kernels, const Decide& decide, const float* scores,
                 int64_t count, int64_t channels) {
  Classes classes = {};
  if (decide.regions.empty()) kernels.argmax({scores, channels}, count, channels, classes.data());
  // Not the next float down from 0, which is subnormal, and counts as 0 in a parallel loop.
  const float below = std::min(std::nextafter(decide.threshold, -INFINITY),
                               decide.threshold - std::numeric_limits<float>::min());
  const float above = decide.passes_when_equal ? below : decide.threshold;
  for (size_t r = 0; r < decide.regions.size(); ++r) {
    const float* region = scores + decide.regions[r];
    for (int64_t i = 0; i < count; ++i) {
      const auto passes = static_cast<size_t>(region[i * channels] > above);
      classes[i] = std::max(classes[i], static_cast<uint16_t>(passes * (r + 1)));
    }
  }
  return classes;
}

class DecideOperator final : public PlanewiseOperator {
 public:
  DecideOperator(const Machine& machine, const Decide& decide, Specs inputs)
      : PlanewiseOperator(decide.Output(inputs)),
        kernels_(KernelsFor<PointwiseKernels>(machine.isa)),
        decide_(decide),
        input_(inputs[0]) {}

  void Run(const RunArguments& arguments) const override {
    const int64_t channels = input_.shape[4];
    const auto run = [&](int64_t plane, Range voxels) {
      for (int64_t first = voxels.begin; first < voxels.end; first += kBatch) {
        const int64_t count = std::min(kBatch, voxels.end - first);
        const float* scores = arguments.inputs[0].at<float>(plane) + first * channels;
        const Classes classes = Classify(kernels_, decide_, scores, count, channels);
        VisitLabelType(output().type, [&]<typename Label>(Label) {
          std::copy_n(classes.begin(), count, arguments.output.at<Label>(plane) + first);
        });
      }
    };
    ForEachVoxelRun(arguments.team, input_.shape, arguments.planes, run);
  }

 private:
  const PointwiseKernels& kernels_;
  Decide decide_;
  TensorSpec input_;
};

class ResampleAndDecideOperator final : public NeighborOperator {
 public:
  ResampleAndDecideOperator(const Machine& machine, const ResampleAndDecide& node, Specs inputs)
      : NeighborOperator(node.axes, inputs[0], node.Output(inputs)),
        pointwise_(KernelsFor<PointwiseKernels>(machine.isa)),
        kernels_(KernelsFor<ResampleKernels>(machine.isa)),
        blend_(KernelsFor<BlendKernels>(machine.isa)),
        decide_(node.decide),
        rounds_to_half_(node.rounds_to_half),
        channels_(inputs[0].shape[4]),
        agreed_{inputs[0].shape[3]},
        scores_{kBatch * channels_} {}

  int64_t ScratchBytes(int threads) const override {
    return agreed_.bytes(threads) + scores_.bytes(threads);
  }

  void Run(const RunArguments& arguments) const override {
    VisitLabelType(output().type, [&]<typename Label>(Label) {
      ForEachRow(arguments.team, output(), arguments.planes,
                 [&](int64_t plane, int64_t row, int thread) {
                   RunRow<Label>(arguments, plane, row, thread);
                 });
    });
  }

 private:
  static constexpr int32_t kMixed = -1;

  template <typename Label>
  void RunRow(const RunArguments& arguments, int64_t plane, int64_t row, int thread) const {
    const int64_t length = input().shape[3];
    const std::array<Corner, 4> corners = CornersOf(plane, row);
    std::array<const Label*, 4> classes;
    RowsAround around;
    for (int r = 0; r < 4; ++r) {
      const Corner& corner = corners[r];
      classes[r] = arguments.inputs[1].at<Label>(corner.plane) + corner.row * length;
      around.rows[r] =
          arguments.inputs[0].at<float>(corner.plane) + corner.row * length * channels_;
      around.weights[r] = static_cast<float>(corner.plane_weight * corner.row_weight);
    }
    int32_t* agreed = agreed_.at(arguments.scratch, thread);
    const auto [a, b, c, d] = classes;
    Agree(a, b, c, d, length, agreed);

    float* scores = scores_.at(arguments.scratch + agreed_.bytes(arguments.team.threads), thread);
    const int64_t width = output().shape[3];
    const Neighbors* columns = neighbors(2).data();
    Label* to = arguments.output.at<Label>(plane) + row * width;
    for (int64_t x = 0; x < width;) {
      std::array<int32_t, kBatch> boundary;
      int64_t count = 0;
      for (; x < width && count < kBatch; ++x) {
        const int32_t lower = agreed[columns[x].lower];
        const int32_t upper = agreed[columns[x].upper];
        to[x] = static_cast<Label>(lower);
        boundary[count] = static_cast<int32_t>(x);
        count += static_cast<int>(lower != upper) | static_cast<int>(lower == kMixed);
      }
      std::array<PointBetween, kBatch> points;
      for (int64_t i = 0; i < count; ++i) {
        const Neighbors& pair = columns[boundary[i]];
        points[i] = {pair.lower * channels_, pair.upper * channels_,
                     static_cast<float>(pair.lower_weight), static_cast<float>(pair.upper_weight)};
      }
      // Boundaries are too scattered for the hardware to fetch their scores ahead.
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t at = points[i].lower; at < points[i].upper + channels_; at += kLineFloats) {
          __builtin_prefetch(around.rows[1] + at);
          __builtin_prefetch(around.rows[3] + at);
        }
      }
      kernels_.interpolate_points(around, points.data(), count, channels_, scores);
      if (rounds_to_half_) blend_.round_to_halves(scores, count * channels_);
      const Classes found = Classify(pointwise_, decide_, scores, count, channels_);
      for (int64_t i = 0; i < count; ++i) to[boundary[i]] = static_cast<Label>(found[i]);
    }
  }

  // The class that four rows have in common at each place, or kMixed.
  template <typename Label>
  static void Agree(const Label* a, const Label* b, const Label* c, const Label* d, int64_t length,
                    int32_t* agreed) {
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) {
      const int32_t first = a[i];
      agreed[i] = ((first ^ b[i]) | (first ^ c[i]) | (first ^ d[i])) == 0 ? first : kMixed;
    }
  }

  const PointwiseKernels& pointwise_;
  const ResampleKernels& kernels_;
  const BlendKernels& blend_;
  Decide decide_;
  bool rounds_to_half_;
  int64_t channels_;
  PerThread<int32_t> agreed_;
  PerThread<float> scores_;
};

}  // namespace

int64_t Decide::ClassOf(const float* scores, int64_t channels) const {
  return Classify(KernelsFor<PointwiseKernels>(Isa::kPortable), *this, scores, 1, channels)[0];
}

TensorSpec Decide::Output(Specs inputs) const {
  RequireVolume(inputs[0], kKind);
  const int64_t channels = inputs[0].shape[4];
  Require(inputs[0].type == DataType::kFp32, "scores must be FP32, not ", inputs[0].type);
  Require(std::ssize(regions) <= kMaxLabel, "there are more than ", kMaxLabel, " regions");
  for (const int64_t channel : regions) {
    Require(channel >= 0 && channel < channels, "a region reads channel ", channel, ", of ",
            channels);
  }
  return VolumeSpec(LabelType(regions.empty() ? channels - 1 : std::ssize(regions)),
                    SizeOfVolume(inputs[0]), 1);
}

OperatorPtr Decide::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<DecideOperator>(target.machine, *this, inputs);
}

TensorSpec ResampleAndDecide::Output(Specs inputs) const {
  Require(inputs[1] == decide.Output(inputs), "the classes do not belong to the scores");
  return SampledSpec(axes, inputs[1], inputs[1].type);
}

OperatorPtr ResampleAndDecide::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<ResampleAndDecideOperator>(target.machine, *this, inputs);
}

}  // namespace cuboid::scan
