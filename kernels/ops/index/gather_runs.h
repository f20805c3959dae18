// One copy that stands for a chain of pads, rolls, transposes and crops, such as the partition of
// a transformer's tokens into shifted windows.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid::op {

// Both tensors are seen as runs of equally many elements. Inputs: a tensor of any type and, for
// each run of the result, the INT32 number of the run to copy there, or -1 for zeros.
struct GatherRuns {
  static constexpr std::string_view kKind = "GatherRuns";
  // A plane of it is a whole number of runs.
  Shape shape;

  TensorSpec Output(Specs inputs) const { return {inputs[0].type, shape}; }
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::op
