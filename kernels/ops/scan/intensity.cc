#include "kernels/ops/scan/intensity.h"

#include <atomic>
#include <cmath>
#include <memory>

#include "kernels/base/status.h"
#include "kernels/ops/loops/voxel_loop.h"
#include "kernels/ops/scan/volume.h"

namespace cuboid::scan {
namespace {

using Voxels = IntensityRule::Voxels;

class NormalizeOperator final : public PlanewiseOperator {
 public:
  NormalizeOperator(const NormalizeIntensity& node, Specs inputs)
      : PlanewiseOperator(node.Output(inputs)),
        rules_(node.rules),
        input_type_(inputs[0].type),
        is_measured_(std::ranges::any_of(rules_, &IntensityRule::is_measured)) {}

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    return input == 1 && is_measured_ ? std::nullopt : std::optional(planes);
  }

  void Run(const RunArguments& arguments) const override {
    const int64_t channels = std::ssize(rules_);
    const int64_t width = output().shape[3];
    ForEachRow(arguments.team, output(), arguments.planes, [&](int64_t plane, int64_t row, int) {
      float* to = arguments.output.at<float>(plane) + row * width * channels;
      const float* from = ReadValues(input_type_, arguments.inputs[0].at<std::byte>(plane),
                                     row * width * channels, width * channels, to);
      for (int64_t c = 0; c < channels; ++c) {
        const IntensityRule& rule = rules_[c];
        const auto measured = [&](int i) { return arguments.inputs[1].at<double>(0)[2 * c + i]; };
        const Change change(rule, rule.origin ? *rule.origin : measured(0),
                            rule.unit ? *rule.unit : measured(1));
        if (channels == 1 && rule.voxels == Voxels::kAll) {
#pragma omp simd
          for (int64_t x = 0; x < width; ++x) to[x] = change(from[x]);
          continue;
        }
        const uint8_t* mask = rule.voxels == Voxels::kMasked
                                  ? arguments.inputs.back().at<uint8_t>(plane) + row * width
                                  : nullptr;
        for (int64_t x = 0; x < width; ++x) {
          const float value = from[x * channels + c];
          const bool changes = mask ? mask[x] != 0 : rule.voxels == Voxels::kAll || value != 0;
          to[x * channels + c] = changes ? change(value) : value;
        }
      }
    });
  }

 private:
  struct Change {
    Change(const IntensityRule& rule, double origin, double unit)
        : clip(rule.clip),
          clamp(rule.clamp),
          origin(static_cast<float>(origin)),
          unit(unit == 0 ? 1 : static_cast<float>(unit)),
          scale(unit == 0 ? 1 : rule.scale),
          offset(rule.offset) {}

    float operator()(float x) const {
      return Clamp((Clamp(x, clip[0], clip[1]) - origin) / unit * scale + offset, clamp[0],
                   clamp[1]);
    }

    IntensityRule::Limits clip;
    IntensityRule::Limits clamp;
    float origin;
    float unit;
    float scale;
    float offset;
  };

  std::vector<IntensityRule> rules_;
  DataType input_type_;
  bool is_measured_;
};

// Calls body(from, to, count) for runs of the floats of the input and of the output.
template <typename Body>
void ForEachFloatRun(const RunArguments& arguments, const Shape& shape, const Body& body) {
  ForEachVoxelRun(arguments.team, shape, arguments.planes, [&](int64_t plane, Range voxels) {
    const int64_t first = voxels.begin * shape[4];
    body(arguments.inputs[0].at<const float>(plane) + first,
         arguments.output.at<float>(plane) + first, voxels.size() * shape[4]);
  });
}

class RequireFiniteOperator final : public PlanewiseOperator {
 public:
  using PlanewiseOperator::PlanewiseOperator;

  void Run(const RunArguments& arguments) const override {
    std::atomic<bool> all_finite = true;
    ForEachFloatRun(arguments, output().shape, [&](const float* from, float* to, int64_t count) {
      int others = 0;
#pragma omp simd reduction(| : others)
      for (int64_t i = 0; i < count; ++i) {
        to[i] = from[i];
        others |= static_cast<int>(!(std::abs(from[i]) <= std::numeric_limits<float>::max()));
      }
      if (others != 0) all_finite = false;
    });
    Require(all_finite,
            "the scan has voxels that are NaN or infinite; replace them, for instance by 0");
  }
};

class TruncateOperator final : public PlanewiseOperator {
 public:
  using PlanewiseOperator::PlanewiseOperator;

  void Run(const RunArguments& arguments) const override {
    ForEachFloatRun(arguments, output().shape, [](const float* from, float* to, int64_t count) {
      std::transform(from, from + count, to, [](float value) { return std::trunc(value); });
    });
  }
};

TensorSpec Floats(const TensorSpec& input, std::string_view user) {
  RequireVolume(input, user);
  Require(input.type == DataType::kFp32, user, " needs FP32, not ", input.type);
  return input;
}

}  // namespace

TensorSpec NormalizeIntensity::Output(Specs inputs) const {
  RequireValues(inputs[0], kKind);
  Require(std::ssize(rules) == inputs[0].shape[4], "there are ", rules.size(), " rules for ",
          inputs[0].shape[4], " channels");
  return {DataType::kFp32, inputs[0].shape};
}

OperatorPtr NormalizeIntensity::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<NormalizeOperator>(*this, inputs);
}

TensorSpec RequireFinite::Output(Specs inputs) const { return Floats(inputs[0], kKind); }

OperatorPtr RequireFinite::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<RequireFiniteOperator>(Output(inputs));
}

TensorSpec Truncate::Output(Specs inputs) const { return Floats(inputs[0], kKind); }

OperatorPtr Truncate::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<TruncateOperator>(Output(inputs));
}

}  // namespace cuboid::scan
