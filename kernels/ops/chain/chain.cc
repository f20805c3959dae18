#include "kernels/ops/chain/chain.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string>

#include "kernels/base/text.h"
#include "kernels/ops/conv/conv.h"
#include "kernels/ops/conv/problem.h"
#include "kernels/ops/elementwise/pointwise.h"
#include "kernels/ops/loops/voxel_loop.h"
#include "kernels/ops/matmul/dense.h"
#include "kernels/ops/normalize/layer_norm.h"
#include "kernels/ops/stencil/stencil_operator.h"

namespace cuboid {
namespace {

using Link = op::Chain::Link;

// The voxels that go through the links together: whole register tiles of every shape.
constexpr int64_t kBlockVoxels = 96;
// A task is a band of a plane. The first link's rows share their inputs, so it should have a few.
constexpr int64_t kBandVoxels = 1536;
constexpr int64_t kLeastBandRows = 4;

std::vector<TensorSpec> SpecsOf(const TensorSpec& input, const std::optional<TensorSpec>& weights) {
  return weights ? std::vector{input, *weights} : std::vector{input};
}

const TensorSpec& InputOf(const op::Chain& chain, size_t link, Specs inputs) {
  const int input = chain.links[link].input;
  return input == op::Chain::kPrevious ? chain.links[link - 1].output : inputs[input];
}

// A layer that treats each voxel alone, set up for one block of them.
OperatorPtr ForBlock(const Description& what, Target target, Specs inputs) {
  std::vector<TensorSpec> block(inputs.begin(), inputs.end());
  block[0].shape = {1, 1, 1, kBlockVoxels, ChannelCount(inputs[0].shape)};
  target.direct_convolution = true;
  return std::dynamic_pointer_cast<const Operator>(what.Choose(target, block));
}

class ChainKernel final : public Operator {
 public:
  ChainKernel(const Target& target, const op::Chain& chain, Specs inputs)
      : Operator(chain.Output(inputs)), row_counts_(inputs.size()) {
    const Shape& shape = output().shape;
    int64_t weight_offset = 0;
    for (size_t i = 0; i < chain.links.size(); ++i) {
      const Link& link = chain.links[i];
      const std::vector<TensorSpec> specs = SpecsOf(InputOf(chain, i, inputs), link.weights);
      const bool is_head =
          op::Chain::PlaceFor(link.what, target, specs) == op::Chain::Place::kFirst;
      const OperatorPtr op =
          is_head ? std::static_pointer_cast<const Operator>(link.what.Choose(target, specs))
                  : ForBlock(link.what, target, specs);
      if (is_head) head_ = std::static_pointer_cast<const StencilOperator>(op);
      stages_.push_back({link, op, dynamic_cast<const StencilOperator*>(op.get()), weight_offset,
                         packing_.bytes});
      weight_offset += link.weights ? link.weights->bytes() : 0;
      if (const std::optional<Packing> packing = op->packing()) {
        packing_.bytes += RoundUp(packing->bytes, kCacheLine);
        packing_.key += StrCat(packing->key, "; ");
      }
      link.epilogue.ForEach([&](int operand, bool per_channel) {
        if (per_channel) row_counts_[operand] = inputs[operand].shape[0];
      });
      const int64_t channels = ChannelCount(link.output.shape);
      voxel_cost_ += op->cost() / static_cast<double>(is_head ? shape[1] * VoxelsPerPlane(shape)
                                                              : kBlockVoxels) +
                     static_cast<double>(channels) / 4;
      if (const StencilOperator* stencil = stages_.back().stencil) {
        block_steps_ += static_cast<int64_t>(stencil->fetches_per_voxel() * kBlockVoxels);
      }
      block_bytes_ = std::max(block_bytes_, kBlockVoxels * channels * 4);
      own_scratch_ = std::max(own_scratch_, RoundUp(op->ScratchBytes(1), kCacheLine));
    }
    granule_ = head_ ? shape[3] : kBlockVoxels;
    granules_ = CeilDiv(VoxelsPerPlane(shape), granule_);
    bands_ = CeilDiv(granules_, std::max(kBandVoxels / granule_, kLeastBandRows));
    if (head_) {
      const int64_t row_bytes = granule_ * ChannelCount(head_->output().shape) * 4;
      band_bytes_ = RoundUp(CeilDiv(granules_, bands_) * row_bytes, kCacheLine);
    }
  }

  std::string algorithm() const override {
    std::string names;
    for (const Stage& stage : stages_) {
      const std::string name = stage.op->algorithm();
      names += StrCat(names.empty() ? "" : " + ", name.empty() ? stage.link.what.kind() : name);
    }
    return names;
  }

  bool TakesVoxelStrides() const override { return true; }

  int64_t SlabEnd(int64_t begin, int64_t wanted) const override {
    if (head_) wanted = head_->SlabEnd(begin, wanted) - begin;
    return SlabEndWithinStep(begin, wanted, PlaneCost());
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    if (input == op::Chain::kWeights || row_counts_[input] > 0) return std::nullopt;
    return head_ && input == 0 ? head_->InputPlanes(0, planes) : planes;
  }

  int64_t Portions(Range planes) const override {
    return PortionsFor(PlaneCost() * static_cast<double>(planes.size()));
  }

  double cost() const override { return PlaneCost() * static_cast<double>(Depth()); }

  int64_t ScratchBytes(int threads) const override {
    return CheckedMul(threads, own_scratch_ + band_bytes_ + 2 * block_bytes_);
  }

  std::optional<Packing> packing() const override {
    return packing_.bytes > 0 ? std::optional(packing_) : std::nullopt;
  }

  void Pack(const Team& team, const std::byte* weights, std::byte* packed) const override {
    for (const Stage& stage : stages_) {
      stage.op->Pack(team, weights + stage.weight_offset, packed + stage.packed_offset);
    }
  }

  void Run(const RunArguments& arguments) const override {
    const int64_t planes = arguments.planes.size();
    const int64_t voxels = VoxelsPerPlane(output().shape);
    ParallelForPortion(arguments, planes * bands_, [&](int64_t task, int thread) {
      // Neighbouring planes share the first link's inputs. Without that, memory is read in order.
      const int64_t plane = head_ ? task % planes : task / bands_;
      const Range band = EvenPart(granules_, bands_, head_ ? task / planes : task % bands_);
      RunBand(arguments, arguments.planes.begin + plane,
              {band.begin * granule_, std::min(band.end * granule_, voxels)},
              arguments.scratch + thread * ScratchBytes(1));
    });
  }

 private:
  struct Stage {
    Link link;
    OperatorPtr op;
    // Null for a VoxelOperator.
    const StencilOperator* stencil;
    int64_t weight_offset;
    int64_t packed_offset;
  };

  // Where a stage works. The tensors that it is given start at these voxels.
  struct Spot {
    int64_t plane;
    Range voxels;
    Planes previous;
    Planes result;
    PrefetchQueue* wanted_next = nullptr;
  };

  int64_t Depth() const { return output().rank() == 5 ? output().shape[1] : 1; }
  double PlaneCost() const {
    return voxel_cost_ * static_cast<double>(VoxelsPerPlane(output().shape));
  }

  static Planes From(const Planes& planes, int64_t plane, int64_t voxel) {
    return {planes.at<std::byte>(plane) + voxel * planes.voxel_stride * 4, 1, 0,
            planes.voxel_stride};
  }

  void RunBand(const RunArguments& arguments, int64_t plane, Range band, std::byte* scratch) const {
    std::byte* blocks = scratch + own_scratch_;
    Planes rows;
    if (head_) {
      rows = {blocks + 2 * block_bytes_, 1, 0, ChannelCount(head_->output().shape)};
      RunStage(arguments, stages_[0], {plane, band, {}, rows}, scratch);
    }
    PrefetchQueue queue;
    for (int64_t first = band.begin; first < band.end; first += kBlockVoxels) {
      Spot spot = {plane, {first, std::min(first + kBlockVoxels, band.end)}};
      if (block_steps_ > 0) {
        QueueBlock(arguments, plane, spot.voxels.end, queue);
        spot.wanted_next = &queue;
      }
      if (head_) spot.result = From(rows, 0, first - band.begin);
      for (size_t i = head_ ? 1 : 0; i < stages_.size(); ++i) {
        spot.previous = spot.result;
        spot.result = i + 1 == stages_.size() ? From(arguments.output, plane, first)
                                              : Planes{blocks + i % 2 * block_bytes_, 1, 0,
                                                       ChannelCount(stages_[i].link.output.shape)};
        RunStage(arguments, stages_[i], spot, scratch);
      }
    }
    FinishStores(arguments);
  }

  // The products of one block fetch what the next one reads and writes in memory.
  void QueueBlock(const RunArguments& arguments, int64_t plane, int64_t first,
                  PrefetchQueue& queue) const {
    queue.Clear();
    const int64_t count = std::min(kBlockVoxels, VoxelsPerPlane(output().shape) - first);
    const auto add = [&](const Planes& tensor) {
      const float* start = tensor.at<const float>(plane) + first * tensor.voxel_stride;
      queue.Add(start, start + (count - 1) * tensor.voxel_stride + 1);
    };
    for (size_t input = head_ ? 1 : 0; count > 0 && input < row_counts_.size(); ++input) {
      if (input != op::Chain::kWeights && row_counts_[input] == 0) add(arguments.inputs[input]);
    }
    if (count > 0 && !arguments.output_is_cold) add(arguments.output);
    queue.SpreadOver(block_steps_);
  }

  void RunStage(const RunArguments& chain, const Stage& stage, const Spot& spot,
                std::byte* scratch) const {
    const auto operand = [&](int number, bool per_channel) {
      if (number == op::Chain::kPrevious) return spot.previous;
      if (!per_channel) return From(chain.inputs[number], spot.plane, spot.voxels.begin);
      return From(chain.inputs[number], 0, row_counts_[number] > 1 ? spot.plane / Depth() : 0);
    };
    const bool is_head = stage.op == head_;
    const std::array inputs = {
        is_head ? chain.inputs[0] : operand(stage.link.input, false),
        Planes{chain.inputs[op::Chain::kWeights].data + stage.weight_offset}};
    const RunArguments arguments = {
        .inputs = inputs,
        .output = spot.result,
        .packed_weights = chain.packed_weights + stage.packed_offset,
        .epilogue = stage.link.epilogue.Map(operand),
        .output_is_cold = chain.output_is_cold && &stage == &stages_.back(),
        .wanted_next = spot.wanted_next};
    const Range block = {0, spot.voxels.size()};
    if (is_head) {
      const Range rows = {spot.voxels.begin / granule_, spot.voxels.end / granule_};
      head_->RunAllParts(arguments, {.plane = spot.plane,
                                     .rows = rows,
                                     .columns = {0, granule_},
                                     .scratch = scratch,
                                     .first_output_row = rows.begin});
    } else if (stage.stencil) {
      stage.stencil->RunAllParts(arguments, {.rows = {0, 1}, .columns = block, .scratch = scratch});
    } else {
      static_cast<const VoxelOperator&>(*stage.op).RunVoxels(arguments, 0, block);
    }
  }

  std::vector<Stage> stages_;
  // The first stage, if it is a stencil of more than one tap.
  std::shared_ptr<const StencilOperator> head_;
  // For each input: how many rows it has if it is per channel, and otherwise 0.
  std::vector<int64_t> row_counts_;
  Packing packing_ = {op::Chain::kWeights};
  double voxel_cost_ = 0;
  // How often, roughly, the stages of one block take from a PrefetchQueue.
  int64_t block_steps_ = 0;
  // A plane is cut into bands of whole granules, which are rows or blocks.
  int64_t granule_ = 1;
  int64_t granules_ = 1;
  int64_t bands_ = 1;
  // A thread's scratch has the stages' own, two blocks and the head's results.
  int64_t own_scratch_ = 0;
  int64_t block_bytes_ = 0;
  int64_t band_bytes_ = 0;
};

}  // namespace

op::Chain::Place op::Chain::PlaceFor(const Description& what, const Target& target, Specs inputs) {
  // A block of its results, or a band of a depthwise layer's, should fit in the cache.
  const int64_t most_floats = target.machine.l2_bytes / 16;
  const Shape shape = what.Output(inputs).shape;
  if (kBlockVoxels * ChannelCount(shape) > most_floats) return Place::kNowhere;
  if (const auto* conv = what.As<Conv>()) {
    const ConvProblem problem = ConvProblem::Check(inputs[0], inputs[1], conv->options);
    if (problem.IsDepthwise()) {
      return kLeastBandRows * shape[3] * shape[4] <= 2 * most_floats ? Place::kFirst
                                                                     : Place::kNowhere;
    }
    const auto is_pointwise = [](const StencilAxis& axis) {
      return axis.taps == 1 && axis.stride == 1 && axis.pad_before == 0 &&
             axis.input == axis.output;
    };
    if (!std::ranges::all_of(problem.geometry.axes, is_pointwise)) return Place::kNowhere;
  } else if (!what.As<Dense>() && !what.As<Pointwise>() && !what.As<LayerNorm>()) {
    return Place::kNowhere;
  }
  const OperatorPtr op = ForBlock(what, target, inputs);
  const bool runs_blocks = dynamic_cast<const StencilOperator*>(op.get()) != nullptr ||
                           dynamic_cast<const VoxelOperator*>(op.get()) != nullptr;
  return runs_blocks ? Place::kAnywhere : Place::kNowhere;
}

OperatorPtr op::Chain::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<ChainKernel>(target, *this, inputs);
}

double op::Chain::Flops(Specs inputs) const {
  double flops = 0;
  for (size_t i = 0; i < links.size(); ++i) {
    flops += links[i].what.Flops(SpecsOf(InputOf(*this, i, inputs), links[i].weights));
  }
  return flops;
}

}  // namespace cuboid
