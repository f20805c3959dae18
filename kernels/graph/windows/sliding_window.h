// Runs a network on overlapping windows of a volume and blends the results, as MONAI and nnU-Net
// do. Planes leave as soon as their last window is done, so memory follows the cross-section.
#pragma once

#include <functional>

#include "kernels/base/tensor.h"
#include "kernels/graph/graph.h"
#include "kernels/graph/plan.h"
#include "kernels/ops/stencil/geometry.h"

namespace cuboid {

struct SlidingWindowOptions {
  enum class Blend { kConstant, kGaussian };
  enum class Rule { kMonai, kNnunet };

  Axes3 window = {1, 1, 1};
  double overlap = 0.25;
  Blend blend = Blend::kConstant;
  Rule rule = Rule::kMonai;
  // Averages the results over all eight flips of each window.
  bool mirror = false;
  // Reduces the blended scores as AddChannelArgMax does.
  bool argmax = false;
};

// Builds the network for an input of the given spec, [1, C, window...]. The graph must have one
// input, and FP32 outputs of the shape [1, K, window...], with no argmax of its own.
using WindowGraphBuilder = std::function<Graph(const TensorSpec& window)>;

// `volume` is FP32 [N, C, D, H, W]. The plan's ports are named as the graph's, and its outputs are
// [N, K, D, H, W]. Throws INVALID_ARGUMENT, naming the option, for anything that does not fit.
PlanPtr PlanSlidingWindows(const TensorSpec& volume, const SlidingWindowOptions& windows,
                           const WindowGraphBuilder& build, const PlanOptions& options);

}  // namespace cuboid
