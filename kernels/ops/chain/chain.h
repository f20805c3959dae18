// Several layers that a thread takes a few voxels through at a time, so that the tensors between
// them never leave its cache: a depthwise layer, say, with the normalisation and the two pointwise
// layers that follow it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/ops/description.h"

namespace cuboid::op {

// Inputs: the first link's input, the weights of all links one after another in FP32, and whatever
// else the links name.
struct Chain {
  static constexpr std::string_view kKind = "Chain";
  static constexpr int kWeights = 1;
  // As an operand: the result of the link before.
  static constexpr int kPrevious = -1;

  // Operands are numbers of the node's inputs.
  struct Link {
    Description what;
    int input = kPrevious;
    std::optional<TensorSpec> weights;
    EpilogueOf<int> epilogue;
    TensorSpec output;
  };

  // Where a node may stand. Its inputs are FP32.
  enum class Place { kNowhere, kFirst, kAnywhere };
  static Place PlaceFor(const Description& what, const Target& target, Specs inputs);

  std::vector<Link> links;

  TensorSpec Output(Specs /*inputs*/) const { return links.back().output; }
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  double Flops(Specs inputs) const;
};

}  // namespace cuboid::op
