// What is done to labels voxel by voxel.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/ops/description.h"

namespace cuboid::scan {

// Label n becomes table[n], and 0 beyond the table's end.
struct Relabel {
  static constexpr std::string_view kKind = "Relabel";

  std::vector<int64_t> table;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

// The last of its inputs' labels that is not 0. It waits for each input whole, so that the networks
// behind them run one after the other, and never hold their scores at the same time.
struct MergeLabels {
  static constexpr std::string_view kKind = "MergeLabels";

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

// An FP32 channel for each of `labels`, which is 1 where the input has that label and else 0.
struct OneHot {
  static constexpr std::string_view kKind = "OneHot";

  std::vector<int64_t> labels;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::scan
