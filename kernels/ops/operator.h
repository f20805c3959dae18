// The interface between operators and the graph.
//
// An operator has three steps. Planning is its factory function, which needs only shapes and
// options, throws INVALID_ARGUMENT if they do not fit, and returns an immutable object. Packing
// turns weights into the form that the kernels read. Running produces a range of output planes,
// is const, and takes all memory that grows with the problem from its scratch space.
#pragma once

#include <algorithm>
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
  // Whether the output will leave the caches before anything reads it.
  bool output_is_cold = false;
};

// Weights that an operator wants in a form of its own. Running does not read them as an input.
struct Packing {
  int input = 0;
  int64_t bytes = 0;
  // Two operators with the same key pack the same weights to the same bytes.
  std::string key;
};

class Operator {
 public:
  explicit Operator(TensorSpec output) : output_(std::move(output)) {}
  virtual ~Operator() = default;

  const TensorSpec& output() const { return output_; }

  virtual void Run(const RunArguments& arguments) const = 0;
  virtual int64_t ScratchBytes(int /*threads*/) const { return 0; }

  // The defaults from here on suit an operator that reads whole dense inputs and writes its whole
  // dense output in one run.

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

  // Whether Run honours Planes::voxel_stride, in its inputs and its output.
  virtual bool TakesVoxelStrides() const { return false; }
  // Whether Run applies RunArguments::epilogue.
  virtual bool TakesEpilogue() const { return false; }

  virtual std::optional<Packing> packing() const { return std::nullopt; }
  virtual void Pack(const Team& /*team*/, const std::byte* /*weights*/,
                    std::byte* /*packed*/) const {}

  // Roughly the time for one batch entry, in vector multiply-adds. Zero where it is negligible.
  virtual double cost() const { return 0; }

  // The same operator with a slower algorithm that needs less of one thing, or null.
  enum class Saving { kPlanes, kPackedWeights };
  virtual std::shared_ptr<const Operator> Leaner(Saving /*saving*/) const { return nullptr; }

 protected:
  // A SlabEnd of `wanted` planes, or of fewer if those would keep a worker from other jobs.
  int64_t SlabEndWithinStep(int64_t begin, int64_t wanted, double plane_cycles) const {
    constexpr double kStepCycles = 2e8;
    const auto affordable = static_cast<int64_t>(kStepCycles / std::max(plane_cycles, 1.0));
    return std::min(begin + std::clamp<int64_t>(affordable, 1, wanted), PlaneCount(output_.shape));
  }

  // Moves `end` back to a multiple of `granule` planes into its batch entry, or to the entry's end,
  // but keeps one granule.
  int64_t SlabEndOnGranule(int64_t begin, int64_t end, int64_t granule) const {
    const int64_t depth = output_.shape[1];
    return std::max(end - end % depth % granule,
                    std::min(begin + granule, RoundUp(begin + 1, depth)));
  }

 private:
  TensorSpec output_;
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
