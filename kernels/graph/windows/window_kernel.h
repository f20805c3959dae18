// Sliding windows, compiled: where the windows lie, and a program for each network. A slab is one
// or more layers of windows, and the node's own output ring holds the sums of the layer in hand.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/graph/program.h"
#include "kernels/graph/subgraph.h"
#include "kernels/graph/windows/blender.h"

namespace cuboid {

class WindowKernel final : public SubgraphKernel {
 public:
  WindowKernel(const Target& target, const SlidingWindowOptions& options,
               const std::vector<Graph>& networks, TensorSpec input, TensorSpec output);

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override;
  std::optional<Range> InputPlanes(int input, Range planes) const override;
  int64_t WrittenEnd(Range planes) const override;
  Memory memory() const override;
  int64_t passes() const override;
  // In window_runner.cc.
  std::unique_ptr<SubgraphRunner> Start(const Bindings& bindings, const NodeLabel& label,
                                        Progress& progress) const override;

  const Machine& machine() const { return machine_; }
  const SlidingWindowOptions& options() const { return options_; }
  const TensorSpec& input() const { return input_; }
  // Of the output. A window starts at the same index of the input.
  const Tiling& tiling() const { return tiling_; }
  const std::vector<Program>& networks() const { return networks_; }
  // In each, bit i says whether axis i is flipped. The first flips nothing.
  const std::vector<int>& flips() const { return flips_; }
  int64_t passes_per_window() const { return std::ssize(networks_) * std::ssize(flips_); }
  // How many passes in a row are summed before they are blended.
  int64_t passes_per_sum() const {
    return options_.half_sums ? std::ssize(flips_) : passes_per_window();
  }

  // A network's input and output.
  const TensorSpec& window() const { return networks_[0].inputs[0].port().spec; }
  const TensorSpec& scores() const { return networks_[0].outputs[0].port().spec; }
  // Room for a window, the sum of its passes and, if there are several, the scores of one.
  int64_t buffer_bytes() const;

 private:
  // The last layer of windows that adds to the planes before `end`.
  int64_t LastLayer(int64_t end) const;
  void FitNetworks(const std::vector<Graph>& networks, const Target& target);

  Machine machine_;
  SlidingWindowOptions options_;
  TensorSpec input_;
  Tiling tiling_;
  std::vector<int> flips_;
  std::vector<Program> networks_;
};

}  // namespace cuboid
