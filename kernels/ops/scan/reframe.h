// Swaps, flips, crops and pads the axes of a volume, all in one copy.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "kernels/ops/description.h"
#include "kernels/ops/scan/volume.h"

namespace cuboid::scan {

struct Reframe {
  static constexpr std::string_view kKind = "Reframe";

  // Output index n along an axis is the input's index start + n * step along `source`.
  struct Axis {
    int source = 0;
    int64_t start = 0;
    int64_t step = 1;  // Or -1.
    int64_t size = 0;

    bool operator==(const Axis&) const = default;
  };
  std::array<Axis, 3> axes;
  // What the first channels hold outside the input. The others hold 0.
  std::vector<float> fill;

  static Reframe Identity(const Index3& size);
  // Axis n of the output is the input's axis order[n], backwards if flips[n].
  static Reframe Turn(const Index3& input, const std::array<int, 3>& order,
                      const std::array<bool, 3>& flips = {});

  Index3 size() const { return {axes[0].size, axes[1].size, axes[2].size}; }
  // Whether any output lies outside the input.
  bool Pads(const Index3& input) const;
  // Whether planes can leave before all have come.
  bool Streams() const { return axes[0].source == 0 && axes[0].step == 1; }
  // Puts each voxel back where it was in the input.
  Reframe Inverse(const Index3& input) const;
  // One copy that does this and then `next`, if there is one.
  std::optional<Reframe> Then(const Reframe& next, const Index3& input) const;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace cuboid::scan
