#include "kernels/graph/windows/sliding_window.h"

#include <algorithm>
#include <utility>

#include "kernels/base/layout.h"
#include "kernels/base/status.h"
#include "kernels/graph/compile.h"
#include "kernels/graph/windows/window_plan.h"
#include "kernels/ops/reduce/channel_argmax.h"

namespace cuboid {
namespace {

constexpr int64_t kSlabBytes = int64_t{8} << 20;

const Layout& Outside() {
  static const Layout kLayout(Format::kNchw, 3);
  return kLayout;
}

void CheckOptions(const TensorSpec& volume, const SlidingWindowOptions& options) {
  const Shape window(options.window.begin(), options.window.end());
  Require(std::all_of(window.begin(), window.end(),
                      [](int64_t size) { return size >= 1 && size <= kMaxStencilStep; }),
          "window ", window, " must hold sizes from 1 to ", kMaxStencilStep);
  Require(options.overlap >= 0 && options.overlap < 1, "overlap is ", options.overlap,
          ", but must be at least 0 and less than 1");
  Require(volume.type == DataType::kFp32 && volume.rank() == 5 &&
              ElementCount(std::span(volume.shape).subspan(1)) > 0,
          "window needs an FP32 volume [N, C, D, H, W] with voxels, but the input is ", volume.type,
          volume.shape);
}

// The network then reads and writes our buffers in place, wherever it is channels-last itself.
void MakeChannelsLast(GraphPort& port) {
  const AxisOrder order = Outside().ChannelsLastOrder();
  const AxisOrder places = InverseOrder(order);
  port.spec.shape = Permute(port.spec.shape, order);
  for (int& axis : port.order) axis = places[axis];
}

PortLayout VolumePort(const Machine& machine, const std::string& name, DataType type,
                      const LayoutSizes& sizes) {
  return {machine,
          {name, {type, Outside().ShapeOf(sizes, 1)}, Outside().ChannelsLastOrder()},
          CheckedMul(sizes.batch, sizes.spatial[0])};
}

WindowOutput PlanOutput(const Machine& machine, const GraphPort& port, const Shape& window,
                        LayoutSizes sizes, bool argmax) {
  const bool is_volume = port.spec.type == DataType::kFp32 && port.spec.rank() == 5;
  const LayoutSizes scores = is_volume ? Outside().SizesOf(port.spec.shape) : LayoutSizes{};
  Require(scores.batch == 1 && scores.spatial == window && scores.channels > 0, "window ", window,
          " needs FP32 outputs with a score for each of its voxels, but '", port.name, "' is ",
          port.spec.type, port.spec.shape);
  sizes.channels = scores.channels;
  OperatorPtr reduce;
  if (argmax) {
    reduce =
        PlanChannelArgMax(machine, {DataType::kFp32, Layout(Format::kNhwc, 3).ShapeOf(sizes, 1)});
    sizes.channels = 1;
  }
  return {VolumePort(machine, port.name, reduce ? reduce->output().type : DataType::kFp32, sizes),
          scores.channels, reduce};
}

int64_t Reserve(WindowPlan& plan, int64_t bytes) {
  return std::exchange(plan.bytes, CheckedAdd(plan.bytes, RoundUp(bytes, kCacheLine)));
}

int64_t PlaneBytes(const WindowPlan& plan, DataType type, int64_t channels) {
  return TensorSpec{type, {plan.tiling[1].length(), plan.tiling[2].length(), channels}}.bytes();
}

RingPlace ReserveRing(WindowPlan& plan, int64_t planes, DataType type, int64_t channels) {
  const int64_t plane_bytes = PlaneBytes(plan, type, channels);
  return {Reserve(plan, CheckedMul(planes, plane_bytes)),
          {nullptr, std::max<int64_t>(planes, 1), plane_bytes, channels}};
}

void ReserveBuffers(WindowPlan& plan, const Graph& graph) {
  const int64_t depth = plan.tiling[0].Covered(0).size();
  int64_t channels = 0;
  for (const WindowOutput& output : plan.outputs) channels += output.channels;
  plan.slab_planes =
      std::clamp<int64_t>(kSlabBytes / PlaneBytes(plan, DataType::kFp32, channels), 1, depth);

  plan.window_offset = Reserve(plan, graph.inputs()[0].spec.bytes());
  int64_t largest = 0;
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    WindowOutput& output = plan.outputs[i];
    const int64_t scores = graph.outputs()[i].spec.bytes();
    largest = std::max(largest, scores);
    output.scores_offset = Reserve(plan, scores);
    output.sums = ReserveRing(plan, depth, DataType::kFp32, output.channels);
    if (output.argmax) {
      output.labels = ReserveRing(plan, plan.slab_planes, output.argmax->output().type, 1);
    }
  }
  if (plan.options.mirror) plan.unflipped_offset = Reserve(plan, largest);
}

// Compiles the network in what the budget leaves, and keeps the whole input only if that fits too.
void ShareBudget(WindowPlan& plan, const Graph& graph, const LayoutSizes& sizes,
                 const PlanOptions& options) {
  const int64_t plane_bytes = PlaneBytes(plan, DataType::kFp32, sizes.channels);
  const int64_t all_planes = plan.chunked ? sizes.batch * sizes.spatial[0] : 0;
  int64_t planes =
      std::min(all_planes, plan.tiling[0].Covered(0).size() + plan.input.planes_per_box());
  int64_t row_weights = 0;
  for (const WindowOutput& output : plan.outputs) {
    row_weights += plan.tiling[2].window() * output.channels * SizeOf(DataType::kFp32);
  }
  const auto own_bytes = [&](int64_t kept) {
    return BufferPool::Footprint(RoundUp(CheckedAdd(plan.bytes, kept * plane_bytes), kCacheLine)) +
           row_weights;
  };
  plan.network = Compile(graph, {Transfer::kWhole, options.threads,
                                 std::max<int64_t>(options.memory_budget - own_bytes(planes), 0)});
  const PlanInfo& network = plan.network->info();
  if (options.transfer == Transfer::kAnyOrder &&
      own_bytes(all_planes) + network.memory_bytes <= options.memory_budget) {
    planes = all_planes;
  }

  PlanInfo& info = plan.description;
  info.order_required = planes < all_planes;
  info.memory_bytes = own_bytes(planes) + network.memory_bytes;
  info.resident_bytes = network.resident_bytes + int64_t{sizeof(WindowPlan)};
  for (const int64_t size : plan.options.window)
    info.resident_bytes += size * SizeOf(DataType::kFp32);
  plan.received = ReserveRing(plan, planes, DataType::kFp32, sizes.channels);
}

}  // namespace

PlanPtr PlanSlidingWindows(const TensorSpec& volume, const SlidingWindowOptions& windows,
                           const WindowGraphBuilder& build, const PlanOptions& options) {
  CheckOptions(volume, windows);
  const LayoutSizes sizes = Outside().SizesOf(volume.shape);
  const Shape window(windows.window.begin(), windows.window.end());
  const TensorSpec patch = {volume.type, Outside().ShapeOf({1, window, sizes.channels}, 1)};
  Graph graph = build(patch);
  Require(graph.inputs().size() == 1 && graph.inputs()[0].spec == patch && !graph.outputs().empty(),
          "window needs a network with one input and at least one output");

  const Machine& machine = graph.machine();
  const auto along = [&](int axis) { return AxisTiling(sizes.spatial[axis], windows, axis); };
  auto plan =
      std::make_shared<WindowPlan>(machine, windows, Tiling{along(0), along(1), along(2)},
                                   VolumePort(machine, graph.inputs()[0].name, volume.type, sizes));
  plan->chunked = options.transfer != Transfer::kWhole;
  plan->description.inputs = {plan->input.port()};
  plan->description.upload_order = {0};
  MakeChannelsLast(graph.mutable_inputs()[0]);
  for (GraphPort& port : graph.mutable_outputs()) {
    plan->outputs.push_back(PlanOutput(machine, port, window, sizes, windows.argmax));
    plan->description.outputs.push_back(plan->outputs.back().layout.port());
    MakeChannelsLast(port);
  }
  ReserveBuffers(*plan, graph);
  ShareBudget(*plan, graph, sizes, options);
  return plan;
}

}  // namespace cuboid
