#include "tests/support/run_plan.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid::testing {
namespace {

// Calls visit(index in the tensor, index in the box) for each element of the box.
template <typename Visit>
void ForEachElement(const Shape& tensor, const Box& box, const Visit& visit) {
  const Shape strides = DenseStrides(tensor);
  const int64_t count = ElementCount(box.shape);
  for (int64_t i = 0; i < count; ++i) {
    int64_t index = 0;
    int64_t rest = i;
    for (size_t axis = tensor.size(); axis-- > 0; rest /= box.shape[axis]) {
      index += (box.offset[axis] + rest % box.shape[axis]) * strides[axis];
    }
    visit(index, i);
  }
}

class Collector : public ChunkSink {
 public:
  explicit Collector(std::vector<Tensor>& outputs) : outputs_(outputs) {
    for (const Tensor& output : outputs) arrivals_.emplace_back(output.spec().elements(), 0);
  }

  std::byte* Open(int output, const Box& box) override {
    const TensorSpec& spec = outputs_[output].spec();
    RequireInside(box, spec.shape);
    const TensorSpec part = {spec.type, box.shape};
    return open_.emplace_back(Chunk{output, box, Tensor(part)}).data.data();
  }

  void Flush() {
    int64_t bytes = 0;
    for (const Chunk& chunk : open_) {
      Tensor& output = outputs_[chunk.output];
      const int64_t size = SizeOf(output.spec().type);
      bytes += chunk.data.spec().bytes();
      ForEachElement(output.spec().shape, chunk.box, [&](int64_t index, int64_t i) {
        std::memcpy(output.data() + index * size, chunk.data.data() + i * size, size);
        ++arrivals_[chunk.output][index];
      });
    }
    Require(bytes <= kChunkBytes, "one step sent ", bytes, " bytes");
    open_.clear();
  }

  void RequireComplete() const {
    for (const std::vector<uint8_t>& counts : arrivals_) {
      Require(std::count(counts.begin(), counts.end(), 1) == std::ssize(counts),
              "an output element came twice or never");
    }
  }

 private:
  struct Chunk {
    int output;
    Box box;
    Tensor data;
  };

  std::vector<Tensor>& outputs_;
  std::vector<std::vector<uint8_t>> arrivals_;
  std::deque<Chunk> open_;
};

std::deque<std::pair<int, Box>> Uploads(const PlanInfo& info, bool scrambled) {
  std::deque<std::pair<int, Box>> uploads;
  for (const int input : info.upload_order) {
    const Port& port = info.inputs[input];
    Shape box_shape = port.box_shape;
    for (size_t axis = 0; scrambled && axis < box_shape.size(); ++axis) {
      box_shape[axis] = port.spec.shape[axis] * 2 / 3 + 1;
    }
    const BoxGrid grid(port.spec.shape, box_shape, port.axis_order);
    for (int64_t i = 0; i < grid.size(); ++i) uploads.emplace_back(input, grid[i]);
  }
  if (scrambled) std::reverse(uploads.begin(), uploads.end());
  return uploads;
}

}  // namespace

std::vector<Tensor> RunPlan(const Plan& plan, const PlanOptions& options,
                            const std::vector<ConstTensorView>& inputs) {
  const PlanInfo& info = plan.info();
  const Team team = {options.threads};
  BufferPool buffers(0);
  WeightCache weights(0);
  Bindings bindings = {&buffers, &weights};
  std::vector<Tensor> outputs;
  for (const Port& port : info.outputs) {
    // All bits set is a NaN, so an element that is never written fails any comparison.
    std::memset(outputs.emplace_back(port.spec).data(), 0xff, port.spec.bytes());
  }

  if (options.transfer == Transfer::kWhole) {
    for (const ConstTensorView& input : inputs) bindings.inputs.push_back(input.data);
    for (Tensor& output : outputs) bindings.outputs.push_back(output.data());
    const auto execution = plan.Start(bindings);
    while (execution->Step(team) == Execution::State::kRunning) {
    }
    return outputs;
  }

  Collector collector(outputs);
  bindings.sink = &collector;
  auto uploads = Uploads(info, options.transfer == Transfer::kAnyOrder && !info.order_required);
  std::vector<std::byte> chunk;
  const auto execution = plan.Start(bindings);
  for (auto state = Execution::State::kRunning; state != Execution::State::kDone;) {
    state = execution->Step(team);
    collector.Flush();
    if (state != Execution::State::kNeedsInput) continue;
    Require(!uploads.empty(), "the plan wants more input than there is");
    const Box& box = uploads.front().second;
    const ConstTensorView& input = inputs[uploads.front().first];
    const int64_t size = SizeOf(input.spec.type);
    chunk.resize(ElementCount(box.shape) * size);
    ForEachElement(input.spec.shape, box, [&](int64_t index, int64_t i) {
      std::memcpy(&chunk[i * size], input.data + index * size, size);
    });
    execution->Feed(team, uploads.front().first, box, chunk.data());
    uploads.pop_front();
  }
  Require(uploads.empty(), "the plan finished before its input did");
  collector.RequireComplete();
  return outputs;
}

}  // namespace cuboid::testing
