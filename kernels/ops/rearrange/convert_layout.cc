#include "kernels/ops/rearrange/rearrangement.h"

namespace cuboid {
namespace {

// One for each of N, the spatial axes and C, in that order.
std::vector<Placement> Placements(const Layout& layout, const Shape& shape) {
  const int last = layout.rank() - 1;
  std::vector<Placement> placements;
  for (const int axis : layout.ChannelsLastOrder()) {
    if (axis == last && layout.DividedAxis()) {
      placements.back().minor = {axis, shape[axis]};
    } else {
      placements.push_back({.major = {axis, shape[axis]}});
    }
  }
  return placements;
}

}  // namespace

Rearrangement LayoutConversion(const TensorSpec& input, Format from, Format to,
                               int64_t vector_width) {
  const Shape shape = ConvertShape(input.shape, from, to, vector_width);
  const std::vector<Placement> sources =
      Placements(Layout::OfShape(from, input.shape), input.shape);
  const std::vector<Placement> targets = Placements(Layout::OfShape(to, shape), shape);

  Rearrangement result = {.input = input, .output = {input.type, shape}};
  for (size_t i = 0; i < sources.size(); ++i) {
    const Placement& source = sources[i];
    const Placement& target = targets[i];
    if (source.minor.size > 1 && source.minor.size == target.minor.size) {
      // Vectors that stay whole need no regrouping.
      result.dimensions.push_back({source.major.size, {source.major}, {target.major}});
      result.dimensions.push_back({source.minor.size, {source.minor}, {target.minor}});
    } else {
      result.dimensions.push_back({source.extent(), source, target});
    }
  }
  return result;
}

}  // namespace cuboid
