// Winograd convolution, fused in cache: a block of tiles goes through the input transform, one
// small matrix product for each point and the output transform, so the transformed volume never
// exists. A 4x4x4 tile of a 3x3x3 filter takes an eighth of the multiplications.
#pragma once

#include "kernels/ops/conv/problem.h"
#include "kernels/ops/conv/winograd_choice.h"

namespace cuboid {

// `shape` is one of PossibleTiles(problem).
OperatorPtr PlanWinograd(const Machine& machine, const ConvProblem& problem, const TileShape& shape,
                         Products products = Products::kFp32);

}  // namespace cuboid
