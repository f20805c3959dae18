// The cost model that picks a Winograd tile for a convolution.
#pragma once

#include <optional>

#include "kernels/ops/conv/problem.h"
#include "kernels/simd/winograd.h"

namespace cuboid {

enum class Products { kFp32, kInt16 };

struct WinogradChoice {
  TileShape shape;
  Products products;
  double cost;  // As DirectCost.
};

// Every tile that computes the problem to its precision, whatever it costs.
std::vector<TileShape> PossibleTiles(const ConvProblem& problem,
                                     Products products = Products::kFp32);
double WinogradCost(const Machine& machine, const ConvProblem& problem, const TileShape& shape,
                    Products products);

// The cheapest tile with at most `max_depth` outputs along the depth and `max_points` points, if
// there is one.
std::optional<WinogradChoice> ChooseTile(const Machine& machine, const ConvProblem& problem,
                                         int max_depth = kMaxAxisOutputs,
                                         int64_t max_points = kMaxTilePoints);

}  // namespace cuboid
