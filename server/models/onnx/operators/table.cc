// The list of the files that hold ONNX operators.
#include <map>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

constexpr Rules (*kFiles[])() = {
    RulesIn<"activation">,      // Relu, Gelu, Clip...
    RulesIn<"arithmetic">,      // Add, Pow, Sin...
    RulesIn<"attention">,       // Attention
    RulesIn<"branch">,          // If
    RulesIn<"conv_pool">,       // Conv, MaxPool...
    RulesIn<"depth_space">,     // DepthToSpace, SpaceToDepth
    RulesIn<"einsum">,          // Einsum
    RulesIn<"gather_scatter">,  // Gather, ScatterND, TopK...
    RulesIn<"grid_sample">,     // GridSample
    RulesIn<"hardmax">,         // Hardmax
    RulesIn<"logic">,           // Equal, Not, Where...
    RulesIn<"matmul">,          // Gemm, MatMul
    RulesIn<"normalize">,       // Softmax, LayerNormalization...
    RulesIn<"ranges">,          // Range, OneHot, Trilu...
    RulesIn<"reduce">,          // ReduceSum, ArgMax, CumSum...
    RulesIn<"resize">,          // Resize
    RulesIn<"shape">,           // Reshape, Cast, Shape...
    RulesIn<"slice">,           // Slice, Pad, Concat...
};

}  // namespace

const Rule* FindRule(std::string_view op) {
  static const auto kRules = [] {
    std::map<std::string_view, Rule> rules;
    for (const auto file : kFiles) {
      for (const Rule& rule : file()) rules.emplace(rule.op, rule);
    }
    return rules;
  }();
  const auto found = kRules.find(op);
  return found == kRules.end() ? nullptr : &found->second;
}

}  // namespace cuboid::importer
