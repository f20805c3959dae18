#include "kernels/graph/layers.h"

#include "kernels/base/status.h"
#include "kernels/ops/conv/conv_fp64.h"
#include "kernels/ops/elementwise/cast.h"
#include "kernels/ops/normalize/group_norm.h"
#include "kernels/ops/reduce/channel_argmax.h"

namespace cuboid {
namespace {

ValueId CastTo(Graph& graph, ValueId value, DataType type) {
  const TensorSpec spec = graph.spec(value);
  return spec.type == type ? value : graph.Add(PlanCast(spec, type), {value});
}

DataType WorkingType(DataType type) {
  Require(IsFloat(type), "the input must be FP32, FP64, FP16 or BF16, but is ", type);
  return type == DataType::kFp64 ? type : DataType::kFp32;
}

}  // namespace

ValueId AddConv(Graph& graph, ValueId input, ValueId filter, std::optional<ValueId> bias,
                const ConvOptions& options, bool relu) {
  const DataType type = graph.spec(input).type;
  const DataType working = WorkingType(type);
  Require(graph.spec(filter).type == type, "the filter is ", graph.spec(filter).type,
          ", but the input is ", type);
  input = CastTo(graph, input, working);
  filter = CastTo(graph, filter, working);
  const OperatorPtr conv =
      working == DataType::kFp64
          ? PlanConvFp64(graph.machine(), graph.spec(input), graph.spec(filter), options, relu)
          : PlanConv(graph.machine(), graph.spec(input), graph.spec(filter), options);
  const int64_t channels = ChannelCount(conv->output().shape);
  if (bias) {
    const TensorSpec spec = graph.spec(*bias);
    Require(spec == TensorSpec{type, {channels}}, "the bias is ", spec.type, spec.shape,
            ", but must be ", type, Shape{channels}, ": one value for each output channel");
  }
  if (working == DataType::kFp64) {
    return bias ? graph.Add(conv, {input, filter, *bias}) : graph.Add(conv, {input, filter});
  }

  Epilogue epilogue;
  if (bias) epilogue.shift = graph.AddReshape(CastTo(graph, *bias, working), {1, channels});
  if (relu) epilogue.activation.kind = Activation::Kind::kRelu;
  const ValueId sums = graph.Add(conv, {input, filter});
  return CastTo(graph, bias || relu ? graph.AddPointwise(sums, epilogue) : sums, type);
}

ValueId AddPool(Graph& graph, ValueId input, const PoolOptions& options) {
  const DataType type = graph.spec(input).type;
  input = CastTo(graph, input, WorkingType(type));
  return CastTo(graph, graph.Add(PlanPool(graph.machine(), graph.spec(input), options), {input}),
                type);
}

ValueId AddGroupNorm(Graph& graph, ValueId input, int64_t groups, float epsilon) {
  const TensorSpec spec = graph.spec(input);
  const ValueId moments = graph.Add(PlanPlaneMoments(graph.machine(), spec), {input});
  const auto factor = [&](NormFactor which) {
    return graph.Add(PlanNormFactor(spec, groups, epsilon, which), {moments});
  };
  return graph.AddPointwise(input, {factor(NormFactor::kScale), factor(NormFactor::kShift)});
}

ValueId AddChannelArgMax(Graph& graph, ValueId input) {
  return graph.Add(PlanChannelArgMax(graph.machine(), graph.spec(input)), {input});
}

}  // namespace cuboid
