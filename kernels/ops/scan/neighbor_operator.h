// The base of the resamplers that make each row from the two planes and two rows around it.
#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/ops/operator.h"
#include "kernels/ops/scan/sampling.h"

namespace cuboid::scan {

// All its inputs lie on the grid that is sampled.
class NeighborOperator : public Operator {
 public:
  NeighborOperator(const Sampling& axes, TensorSpec input, TensorSpec output)
      : Operator(std::move(output)),
        input_(std::move(input)),
        neighbors_{ListNeighbors(axes[0]), ListNeighbors(axes[1]), ListNeighbors(axes[2])} {}

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    // The input's planes may be far larger than the output's, by which `wanted` was chosen.
    constexpr int64_t kSlabBytes = int64_t{32} << 20;
    const int64_t bytes = CeilDiv(input_.bytes(), output().shape[1]);
    return std::min(begin + std::clamp<int64_t>(kSlabBytes / bytes, 1, wanted), output().shape[1]);
  }
  std::optional<Range> InputPlanes(int /*input*/, Range planes) const override {
    return NeighborRange(neighbors_[0], planes);
  }

 protected:
  // One of the four rows around an output row.
  struct Corner {
    int64_t plane;
    int64_t row;
    double plane_weight;
    double row_weight;
  };

  std::array<Corner, 4> CornersOf(int64_t plane, int64_t row) const {
    const Neighbors& z = neighbors_[0][plane];
    const Neighbors& y = neighbors_[1][row];
    return {{{z.lower, y.lower, z.lower_weight, y.lower_weight},
             {z.lower, y.upper, z.lower_weight, y.upper_weight},
             {z.upper, y.lower, z.upper_weight, y.lower_weight},
             {z.upper, y.upper, z.upper_weight, y.upper_weight}}};
  }

  const TensorSpec& input() const { return input_; }
  const std::vector<Neighbors>& neighbors(int axis) const { return neighbors_[axis]; }

 private:
  TensorSpec input_;
  std::array<std::vector<Neighbors>, 3> neighbors_;
};

}  // namespace cuboid::scan
