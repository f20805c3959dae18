#include "server/models/onnx/onnx_model.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/graph/compile.h"
#include "kernels/graph/windows/sliding_window.h"
#include "server/models/onnx/lower.h"
#include "server/models/onnx/network.h"
#include "server/models/parameters.h"

namespace cuboid {
namespace {

using importer::Network;
using importer::NetworkPort;

TensorSignature SignatureOf(const NetworkPort& port) {
  return {port.name, {port.type, port.shape.value_or(Shape{-1})}};
}

std::optional<SlidingWindowOptions> ReadWindows(const ParameterReader& parameters) {
  using Blend = SlidingWindowOptions::Blend;
  using Rule = SlidingWindowOptions::Rule;
  const std::optional<Axes3> window = parameters.ThreeAxes("window");
  if (!window) {
    for (const char* name : {"overlap", "blend", "window_rule", "mirror"}) {
      if (parameters.Has(name)) parameters.Refuse(name, "given with the parameter window");
    }
    return std::nullopt;
  }
  SlidingWindowOptions options = {*window};
  options.overlap = parameters.Number("overlap").value_or(options.overlap);
  options.blend =
      parameters
          .Choice<Blend>("blend", {{"constant", Blend::kConstant}, {"gaussian", Blend::kGaussian}})
          .value_or(options.blend);
  options.rule =
      parameters.Choice<Rule>("window_rule", {{"monai", Rule::kMonai}, {"nnunet", Rule::kNnunet}})
          .value_or(options.rule);
  options.mirror = parameters.Flag("mirror").value_or(options.mirror);
  return options;
}

class OnnxModel final : public Model {
 public:
  OnnxModel(Network network, const OnnxModelOptions& options)
      : network_(std::move(network)),
        options_(options),
        description_{options.name, options.version, "onnx"},
        deciding_(importer::ShapeDecidingInputs(network_)) {
    // Weights that a request may replace are left out, or clients would think that they must.
    for (const NetworkPort& input : network_.inputs) {
      if (!network_.weights.contains(input.name)) description_.inputs.push_back(SignatureOf(input));
    }
    for (const NetworkPort& output : network_.outputs) {
      description_.outputs.push_back(SignatureOf(output));
    }
    RequireFixedShapesFit();
  }

  const ModelDescription& description() const override { return description_; }
  std::vector<std::string> ShapeDecidingInputs() const override { return deciding_; }
  int64_t resident_bytes() const override { return network_.bytes; }

  PlanPtr PlanFor(const PlanRequest& request, const Team& team) const override {
    const ParameterReader parameters(
        request.parameters, description_.name,
        {"argmax", "window", "overlap", "blend", "window_rule", "mirror"});
    const bool argmax = parameters.Flag("argmax").value_or(false);
    std::optional<SlidingWindowOptions> windows = ReadWindows(parameters);
    if (!windows) {
      return Compile(Build(request.inputs, request.outputs, argmax, team), request.options);
    }
    Require(request.inputs.size() == 1, "the parameter window needs a request of one input, not ",
            request.inputs.size());
    windows->argmax = argmax;
    const auto build = [&](const TensorSpec& window) {
      const std::vector<RequestInput> inputs = {{request.inputs[0].name, window}};
      Graph graph = Build(inputs, request.outputs, /*argmax=*/false, team);
      for (const GraphPort& port : graph.outputs()) {
        const std::string refusal = importer::WhyNotScores(port.name, port.spec, inputs);
        Require(!argmax || refusal.empty(), refusal,
                graph.outputs().size() > 1 ? ", or ask only for the other outputs" : "");
      }
      return graph;
    };
    return PlanSlidingWindows(request.inputs[0].spec, *windows, build, request.options);
  }

 private:
  Graph Build(const std::vector<RequestInput>& inputs, const std::vector<std::string>& outputs,
              bool argmax, const Team& team) const {
    Graph graph(options_.machine, team, options_.folding_bytes);
    importer::Lower(network_, inputs, outputs, argmax, graph);
    return graph;
  }

  // A model that can take only one request, and not that one, should not be listed as ready.
  void RequireFixedShapesFit() const {
    std::vector<RequestInput> inputs;
    for (const TensorSignature& input : description_.inputs) {
      if (std::count(input.spec.shape.begin(), input.spec.shape.end(), -1) > 0) return;
      inputs.push_back({input.name, input.spec});
    }
    if (deciding_.empty()) Build(inputs, {}, /*argmax=*/false, {});
  }

  Network network_;
  OnnxModelOptions options_;
  ModelDescription description_;
  std::vector<std::string> deciding_;
};

}  // namespace

ModelPtr LoadOnnxModel(std::istream& file, const OnnxModelOptions& options) {
  return std::make_shared<OnnxModel>(
      importer::ReadNetwork(file, options.folder, options.weight_bytes), options);
}

}  // namespace cuboid
