// Lets a layer tally the moments of its results as it stores them, for the normalisation after it.
// Nothing then reads the results until all are there, so they can be stored past the caches.
#include <optional>

#include "kernels/graph/compile/passes.h"
#include "kernels/ops/normalize/group_norm.h"

namespace cuboid {

void TallyMoments(Program& program) {
  for (Action& moments : program.actions) {
    if (moments.label.kind != op::PlaneMoments::kKind) continue;
    const Operand& input = moments.inputs[0];
    if (input.producers.size() != 1 || input.needs_whole_store) continue;
    Action& layer = program.actions[input.producers[0]];
    if (!layer.op || layer.op->output().elements() == 0 || layer.tallies ||
        layer.epilogue.activation.kind != Activation::Kind::kNone) {
      continue;
    }
    const Shape& volume = layer.op->output().shape;
    const std::optional<TallyLayout> layout = layer.op->tally_layout();
    // A view may have given the layer's results another shape.
    if (!layout || moments.op->output() != MomentsSpec(volume)) continue;
    layer.tallies = {.store = static_cast<int>(program.stores.size()),
                     .voxel_stride = volume[4],
                     .planes = layer.planes,
                     .producers = input.producers};
    program.stores.push_back(
        {.spec = {DataType::kFp64, {volume[0], volume[1], layout->count, 2, volume[4]}}});
    moments.op = PlanMomentsFromTallies(volume, *layout);
    moments.inputs = {*layer.tallies};
  }
}

}  // namespace cuboid
