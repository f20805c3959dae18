#include "kernels/ops/scan/labels.h"

#include <memory>

#include "kernels/base/status.h"
#include "kernels/ops/loops/voxel_loop.h"
#include "kernels/ops/scan/volume.h"

namespace cuboid::scan {
namespace {

// Calls body(from, to, count) for runs of the labels of one input and of the output.
template <typename Body>
void ForEachLabelRun(const RunArguments& arguments, int input, DataType input_type,
                     const TensorSpec& output, const Body& body) {
  ForEachVoxelRun(arguments.team, output.shape, arguments.planes, [&](int64_t plane, Range run) {
    VisitLabelType(input_type, [&]<typename From>(From) {
      VisitLabelType(output.type, [&]<typename To>(To) {
        body(arguments.inputs[input].at<const From>(plane) + run.begin,
             arguments.output.at<To>(plane) + run.begin, run.size());
      });
    });
  });
}

class RelabelOperator final : public PlanewiseOperator {
 public:
  RelabelOperator(const Relabel& relabel, Specs inputs)
      : PlanewiseOperator(relabel.Output(inputs)),
        input_type_(inputs[0].type),
        table_(relabel.table.begin(), relabel.table.end()) {
    table_.resize(size_t{1} << (8 * SizeOf(input_type_)));
  }

  void Run(const RunArguments& arguments) const override {
    const auto look_up = [&]<typename To>(const auto* from, To* to, int64_t count) {
      const uint16_t* table = table_.data();
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(table[from[i]]);
    };
    ForEachLabelRun(arguments, 0, input_type_, output(), look_up);
  }

 private:
  DataType input_type_;
  std::vector<uint16_t> table_;
};

class MergeOperator final : public PlanewiseOperator {
 public:
  MergeOperator(Specs inputs, const TensorSpec& output)
      : PlanewiseOperator(output), inputs_(inputs.begin(), inputs.end()) {}

  std::optional<Range> InputPlanes(int /*input*/, Range /*planes*/) const override {
    return std::nullopt;
  }

  void Run(const RunArguments& arguments) const override {
    for (int input = 0; input < std::ssize(inputs_); ++input) {
      const auto paint = [&]<typename To>(const auto* from, To* to, int64_t count) {
        if (input == 0) return static_cast<void>(std::copy_n(from, count, to));
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) {
          const To below = to[i];
          to[i] = from[i] != 0 ? static_cast<To>(from[i]) : below;
        }
      };
      ForEachLabelRun(arguments, input, inputs_[input].type, output(), paint);
    }
  }

 private:
  std::vector<TensorSpec> inputs_;
};

class OneHotOperator final : public PlanewiseOperator {
 public:
  OneHotOperator(const OneHot& one_hot, Specs inputs)
      : PlanewiseOperator(one_hot.Output(inputs)),
        input_type_(inputs[0].type),
        labels_(one_hot.labels.begin(), one_hot.labels.end()) {}

  void Run(const RunArguments& arguments) const override {
    const int64_t channels = std::ssize(labels_);
    ForEachVoxelRun(arguments.team, output().shape, arguments.planes,
                    [&](int64_t plane, Range run) {
                      VisitLabelType(input_type_, [&]<typename Label>(Label) {
                        const Label* from = arguments.inputs[0].at<Label>(plane);
                        float* to = arguments.output.at<float>(plane) + run.begin * channels;
                        for (int64_t i = run.begin; i < run.end; ++i, to += channels) {
                          const int32_t label = from[i];
#pragma omp simd
                          for (int64_t c = 0; c < channels; ++c)
                            to[c] = labels_[c] == label ? 1 : 0;
                        }
                      });
                    });
  }

 private:
  DataType input_type_;
  std::vector<int32_t> labels_;
};

}  // namespace

TensorSpec Relabel::Output(Specs inputs) const {
  RequireLabels(inputs[0], kKind);
  return {LabelType(table.empty() ? 0 : std::ranges::max(table)), inputs[0].shape};
}

OperatorPtr Relabel::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<RelabelOperator>(*this, inputs);
}

TensorSpec MergeLabels::Output(Specs inputs) const {
  TensorSpec output = inputs[0];
  for (const TensorSpec& input : inputs) {
    RequireLabels(input, kKind);
    Require(input.shape == output.shape, "labels of the shapes ", output.shape, " and ",
            input.shape, " cannot be merged");
    if (input.type == DataType::kUint16) output.type = input.type;
  }
  return output;
}

OperatorPtr MergeLabels::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<MergeOperator>(inputs, Output(inputs));
}

TensorSpec OneHot::Output(Specs inputs) const {
  RequireLabels(inputs[0], kKind);
  TensorSpec output = VolumeSpec(DataType::kFp32, SizeOfVolume(inputs[0]), std::ssize(labels));
  RequireVolume(output, kKind);
  return output;
}

OperatorPtr OneHot::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<OneHotOperator>(*this, inputs);
}

}  // namespace cuboid::scan
