// An operator is a kernel that has been set up for certain shapes: how one node is computed.
//
// A node's description chooses it (description.h), and from then on it is immutable. Packing turns
// weights into the form that its inner loops read. Running produces a slab, which is a range of
// output planes (planes.h). That is const, and takes all memory that grows with the problem from
// its scratch space.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "kernels/base/parallel.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/planes.h"
#include "kernels/simd/activation.h"
#include "kernels/simd/prefetch_queue.h"

namespace cuboid {

// Pointwise FP32 work done on a result while it is still in registers:
//   activation(x * scale + shift + residual) + late_residual
// Any operand may be absent. `scale`, `shift` and `slope` (for PRelu) have the shape [1, C] or,
// for a rank-5 result, [N, C]. The residuals have the result's shape.
template <typename Operand>
struct EpilogueOf {
  std::optional<Operand> scale;
  std::optional<Operand> shift;
  std::optional<Operand> residual;
  Activation activation;
  std::optional<Operand> slope;
  std::optional<Operand> late_residual;

  bool empty() const {
    return !scale && !shift && !residual && !late_residual &&
           activation.kind == Activation::Kind::kNone;
  }

  // Puts convert(operand, whether it is per channel) in the place of each operand.
  template <typename Convert>
  auto Map(const Convert& convert) const {
    using Result = std::invoke_result_t<Convert, Operand, bool>;
    const auto map = [&](const std::optional<Operand>& operand, bool per_channel) {
      return operand ? std::optional<Result>(convert(*operand, per_channel)) : std::nullopt;
    };
    return EpilogueOf<Result>{map(scale, true), map(shift, true), map(residual, false),
                              activation,       map(slope, true), map(late_residual, false)};
  }

  template <typename Visit>
  void ForEach(const Visit& visit) const {
    Map([&](const Operand& operand, bool per_channel) {
      visit(operand, per_channel);
      return true;
    });
  }
};

// An operand's planes; for a per-channel operand, plane n is the row for batch entry n.
using EpiloguePlanes = EpilogueOf<Planes>;

// Where an operator can leave the moments of its results, as it stores them. The tallies are
// [N, D, count, 2, C] in FP64, and each has the sums and the sums of squares of some voxels. Only
// every `plane_step`th plane of a batch entry is written.
struct TallyLayout {
  int64_t count = 0;
  int64_t plane_step = 1;
};

struct RunArguments {
  Team team;
  std::span<const Planes> inputs;
  Planes output;
  // The output planes to produce. The output has at least one element; an input may have none.
  Range planes;
  // ScratchBytes() bytes that start on a cache line. Their contents do not outlive the call.
  std::byte* scratch = nullptr;
  const std::byte* packed_weights = nullptr;
  EpiloguePlanes epilogue;
  // Only if it has a TallyLayout, and its epilogue no activation.
  std::optional<Planes> tallies;
  // Whether the output will leave the caches before anything reads it.
  bool output_is_cold = false;
  // Null, or what the caller wants next. This run's operands are then in the cache already.
  PrefetchQueue* wanted_next = nullptr;
  // Which share of the slab's work this run is to do. See Operator::Portions.
  int64_t portion = 0;
  int64_t portions = 1;
};

// Ends a task that may have used streaming stores, which a full fence orders.
inline void FinishStores(const RunArguments& arguments) {
  if (arguments.output_is_cold) std::atomic_thread_fence(std::memory_order_seq_cst);
}

// A ParallelFor over this run's portion of the tasks.
template <typename Body>
void ParallelForPortion(const RunArguments& arguments, int64_t tasks, const Body& body) {
  const Range share = EvenPart(tasks, arguments.portions, arguments.portion);
  ParallelFor(arguments.team, share.size(),
              [&](int64_t task, int thread) { body(share.begin + task, thread); });
}

// Weights that an operator wants in a form of its own. Running does not read them as an input.
struct Packing {
  int input = 0;
  int64_t bytes = 0;
  // Two operators with the same key pack the same weights to the same bytes.
  std::string key;
};

// What a schedule must know of whatever computes a tensor: in which slabs it can make its output,
// and which input planes each needs. The defaults suit one run over whole inputs.
class SlabProducer {
 public:
  explicit SlabProducer(TensorSpec output) : output_(std::move(output)) {}
  virtual ~SlabProducer() = default;

  const TensorSpec& output() const { return output_; }

  // Where the run that starts at output plane `begin` should end, given that about `wanted`
  // planes would suit the caches. Runs follow one another from plane 0.
  virtual int64_t SlabEnd(int64_t /*begin*/, int64_t /*wanted*/) const {
    return PlaneCount(output_.shape);
  }

  // The planes of `input` that the given output planes depend on, or nothing for all of them.
  // Neither end may move backwards from one run to the next.
  virtual std::optional<Range> InputPlanes(int /*input*/, Range /*planes*/) const {
    return std::nullopt;
  }

 private:
  TensorSpec output_;
};

using SlabProducerPtr = std::shared_ptr<const SlabProducer>;

class Operator : public SlabProducer {
 public:
  using SlabProducer::SlabProducer;

  virtual void Run(const RunArguments& arguments) const = 0;
  virtual int64_t ScratchBytes(int /*threads*/) const { return 0; }

  // A slab has at least a plane, which may be too much work for one step. It is then run several
  // times, for one portion after another. This is how many portions would suit one thread.
  virtual int64_t Portions(Range /*planes*/) const { return 1; }

  // Its name in a profile, where a kind of node has several.
  virtual std::string algorithm() const { return ""; }

  // Whether Run honours Planes::voxel_stride, in its inputs and its output.
  virtual bool TakesVoxelStrides() const { return false; }

  virtual std::optional<TallyLayout> tally_layout() const { return std::nullopt; }

  virtual std::optional<Packing> packing() const { return std::nullopt; }
  virtual void Pack(const Team& /*team*/, const std::byte* /*weights*/,
                    std::byte* /*packed*/) const {}

  // Roughly the time for one batch entry, in vector multiply-adds. Zero where it is negligible.
  virtual double cost() const { return 0; }

  // The same operator with a slower algorithm that needs less of one thing, or null.
  enum class Saving { kPlanes, kPackedWeights };
  virtual std::shared_ptr<const Operator> Leaner(Saving /*saving*/) const { return nullptr; }

 protected:
  static constexpr double kStepCycles = 2e8;

  static int64_t PortionsFor(double cycles) {
    return static_cast<int64_t>(std::clamp(cycles / kStepCycles, 0.0, 1e9)) + 1;
  }
  int64_t PortionsByElements(Range planes, double element_cycles) const {
    const int64_t elements = VoxelsPerPlane(output().shape) * ChannelCount(output().shape);
    return PortionsFor(static_cast<double>(planes.size() * elements) * element_cycles);
  }

  // A SlabEnd of `wanted` planes, or of fewer if those would keep a worker from other jobs.
  int64_t SlabEndWithinStep(int64_t begin, int64_t wanted, double plane_cycles) const {
    const auto affordable = static_cast<int64_t>(kStepCycles / std::max(plane_cycles, 1.0));
    return std::min(begin + std::clamp<int64_t>(affordable, 1, wanted), PlaneCount(output().shape));
  }

  // Moves `end` back to a multiple of `granule` planes into its batch entry, or to the entry's end,
  // but keeps one granule.
  int64_t SlabEndOnGranule(int64_t begin, int64_t end, int64_t granule) const {
    const int64_t depth = output().shape[1];
    return std::max(end - end % depth % granule,
                    std::min(begin + granule, RoundUp(begin + 1, depth)));
  }
};

using OperatorPtr = std::shared_ptr<const Operator>;

// An operator whose output plane p needs only plane p of each input.
class PlanewiseOperator : public Operator {
 public:
  using Operator::Operator;

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    return std::min(begin + wanted, PlaneCount(output().shape));
  }
  std::optional<Range> InputPlanes(int /*input*/, Range planes) const override { return planes; }
};

}  // namespace cuboid
