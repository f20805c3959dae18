// The rules for a linear layer, layer normalisation, and the sums and products that follow them.
#include <algorithm>

#include "kernels/graph/rewrites/matching.h"
#include "kernels/graph/rewrites/rules.h"
#include "kernels/ops/elementwise/pointwise.h"
#include "kernels/ops/matmul/dense.h"
#include "kernels/ops/matmul/matmul.h"
#include "kernels/ops/normalize/layer_norm.h"
#include "kernels/ops/reduce/reduce.h"

namespace cuboid::rewrites {
namespace {

// These kernels never split a row, so a longer one would keep the other threads idle.
constexpr int64_t kMostChannels = int64_t{1} << 16;
// Fewer leave most of a vector empty.
constexpr int64_t kLeastChannels = 8;

const Node& Producer(const Graph& graph, ValueId value) {
  return graph.nodes()[BeforeReshapes(graph, value)];
}

bool IsMeanOfRows(const Node& node) {
  const auto* reduce = node.what.As<op::Reduce>();
  return reduce && reduce->reduction == Reduction::kMean && reduce->axis == node.spec.rank() - 1;
}

// Whether `rows` has one element for each row of `whole`, so that it broadcasts along those only.
bool HasOneForEachRow(const Graph& graph, ValueId rows, const TensorSpec& whole) {
  return graph.spec(rows) == WithLength(whole, whole.rank() - 1, 1);
}

// x, if `centred` is x less the mean of each row.
std::optional<ValueId> BeforeCentring(const Graph& graph, ValueId centred) {
  const Node& difference = Producer(graph, centred);
  if (!Applies(difference, Function::kSub) ||
      !HasOneForEachRow(graph, difference.inputs[1], difference.spec)) {
    return std::nullopt;
  }
  const ValueId x = BeforeReshapes(graph, difference.inputs[0]);
  const Node& mean = Producer(graph, difference.inputs[1]);
  if (!IsMeanOfRows(mean) || BeforeReshapes(graph, mean.inputs[0]) != x) return std::nullopt;
  return x;
}

// epsilon, if `root` is sqrt(the variance of each row of x + epsilon).
std::optional<float> EpsilonUnder(const Graph& graph, ValueId root, ValueId x) {
  const Node& sqrt = Producer(graph, root);
  if (!Applies(sqrt, Function::kSqrt)) return std::nullopt;
  const std::optional<WithNumber> sum = AsShifted(graph, BeforeReshapes(graph, sqrt.inputs[0]));
  if (!sum || !IsMeanOfRows(Producer(graph, sum->value))) return std::nullopt;
  const Node& square = Producer(graph, Producer(graph, sum->value).inputs[0]);
  const auto is_centred = [&](ValueId factor) {
    return graph.spec(factor) == square.spec && BeforeCentring(graph, factor) == x;
  };
  if (!Applies(square, Function::kMul) || !std::ranges::all_of(square.inputs, is_centred)) {
    return std::nullopt;
  }
  return sum->number;
}

}  // namespace

std::optional<Replacement> MatchDense(const Graph& graph, ValueId last, int64_t /*room*/) {
  const Node& node = graph.nodes()[last];
  const auto* product = node.what.As<op::MatMul>();
  if (!product || node.spec.type != DataType::kFp32 || !graph.constant(node.inputs[1])) {
    return std::nullopt;
  }
  const int64_t depth = graph.spec(node.inputs[0]).shape.back();
  if (depth == 0 || depth > op::Dense::kMaxDepth ||
      graph.spec(node.inputs[1]).elements() != depth * node.spec.shape.back()) {
    return std::nullopt;
  }
  return Replacement{op::Dense{product->transpose_b}, {node.inputs[0], node.inputs[1]}};
}

std::optional<Replacement> MatchLayerNorm(const Graph& graph, ValueId last, int64_t /*room*/) {
  const Node& node = graph.nodes()[last];
  const bool multiplies = Applies(node, Function::kMul);
  if ((!multiplies && !Applies(node, Function::kDiv)) || node.spec.rank() == 0 ||
      node.spec.shape.back() > kMostChannels ||
      !HasOneForEachRow(graph, node.inputs[1], node.spec)) {
    return std::nullopt;
  }
  ValueId root = node.inputs[1];
  if (multiplies) {
    const Node& reciprocal = Producer(graph, root);
    if (!Applies(reciprocal, Function::kDiv) || UniformValue(graph, reciprocal.inputs[0]) != 1.0F) {
      return std::nullopt;
    }
    root = reciprocal.inputs[1];
  }
  const std::optional<ValueId> x = BeforeCentring(graph, node.inputs[0]);
  if (!x || graph.spec(*x).elements() != node.spec.elements()) return std::nullopt;
  const std::optional<float> epsilon = EpsilonUnder(graph, root, *x);
  if (!epsilon) return std::nullopt;
  // In the result's shape where there is that choice, so that the scale and the bias can follow.
  const ValueId shaped = Producer(graph, node.inputs[0]).inputs[0];
  return Replacement{op::LayerNorm{*epsilon}, {shaped}};
}

std::optional<Replacement> MatchEpilogue(const Graph& graph, ValueId last, int64_t /*room*/) {
  const Node& node = graph.nodes()[last];
  const bool adds = Applies(node, Function::kAdd);
  const int64_t channels = ChannelCount(node.spec.shape);
  if ((!adds && !Applies(node, Function::kMul)) || channels < kLeastChannels ||
      channels > kMostChannels) {
    return std::nullopt;
  }
  for (const int side : {0, 1}) {
    const ValueId x = node.inputs[side];
    const ValueId other = node.inputs[1 - side];
    if (graph.spec(x) != node.spec || graph.constant(x)) continue;
    const TensorSpec spec = graph.spec(other);
    if (graph.constant(other) && spec.elements() == channels && spec.shape.back() == channels) {
      return Replacement{op::Pointwise{}, {x}, adds ? Epilogue{.shift = other} : Epilogue{other}};
    }
    if (adds && spec == node.spec) return Replacement{op::Pointwise{}, {x}, {.residual = other}};
  }
  return std::nullopt;
}

}  // namespace cuboid::rewrites
