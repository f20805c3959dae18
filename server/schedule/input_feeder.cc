#include "server/schedule/input_feeder.h"

#include <algorithm>
#include <utility>

#include "kernels/ops/strided_copy/strided_copy.h"
#include "server/schedule/stopwatch.h"

namespace cuboid::server {

std::vector<const std::byte*> InputFeeder::UnpackAll(const Team& team) {
  std::vector<const std::byte*> elements;
  elements.reserve(info().inputs.size());
  for (int port = 0; port < std::ssize(info().inputs); ++port) {
    elements.push_back(unpacked_.emplace_back(Unpacked(team, InputOf(port)))->data());
  }
  return elements;
}

void InputFeeder::RequestUploads() {
  Uploads uploads;
  int64_t bytes = 0;
  for (const int port : info().upload_order) {
    const JobInput& input = InputOf(port);
    if (input.spec.bytes() == 0) continue;
    if (input.unpack) {
      inline_ports_.push_back(port);
    } else {
      uploads.emplace_back(job_plan_.request_input[port], &info().inputs[port]);
      bytes += input.spec.bytes();
    }
  }
  inbox_.Expect(bytes);
  observer_.OnAccepted(info(), uploads);
  if (bytes > 0) observer_.OnInputWanted();
}

bool InputFeeder::Feed(const Team& team, Execution& execution) {
  return FeedInline(team, execution) || FeedChunk(team, execution);
}

std::shared_ptr<Buffer> InputFeeder::Unpacked(const Team& team, JobInput& input) {
  std::shared_ptr<Buffer> buffer = engine_.buffers().Borrow(input.spec.bytes());
  const Stopwatch stopwatch(times_.unpack);
  std::exchange(input.unpack, nullptr)(team, buffer->data());
  return buffer;
}

// Feeds an input that came with the request: whole, unless the plan takes it only box by box.
bool InputFeeder::FeedInline(const Team& team, Execution& execution) {
  if (inline_ports_.empty()) return false;
  const int port = inline_ports_.front();
  const bool in_boxes = info().order_required && port == info().upload_order.back();
  if (in_boxes && (next_chunk_ || !inbox_.drained())) return false;
  JobInput& input = InputOf(port);
  if (input.unpack) unpacked_ = {Unpacked(team, input)};
  const std::byte* source = unpacked_[0]->data();
  const Stopwatch stopwatch(times_.compute);
  if (!in_boxes) {
    inline_ports_.pop_front();
    execution.Feed(team, port, WholeBox(input.spec.shape), source);
    return true;
  }
  const Port& wanted = info().inputs[port];
  const BoxGrid grid(input.spec.shape, wanted.box_shape, wanted.axis_order);
  const Box box = grid[next_inline_box_++];
  if (next_inline_box_ == grid.size()) inline_ports_.pop_front();
  const StridedCopy cut = {SizeOf(input.spec.type), box.shape, DenseStrides(input.spec.shape),
                           DenseStrides(box.shape)};
  for (size_t axis = 0; axis < box.offset.size(); ++axis) {
    source += box.offset[axis] * cut.source_strides[axis] * cut.element_size;
  }
  std::byte* const data = Staging(BoxBytes(input.spec, box));
  Copy(engine_.machine(), team, cut, source, data);
  execution.Feed(team, port, box, data);
  return true;
}

bool InputFeeder::FeedChunk(const Team& team, Execution& execution) {
  if (!TakeChunk()) return false;
  const std::unique_ptr<InputChunk> chunk = std::move(next_chunk_);
  std::byte* const data = Staging(BoxBytes(inputs_[chunk->input].spec, chunk->box));
  {
    const Stopwatch stopwatch(times_.unpack);
    chunk->unpack(team, data);
  }
  const std::vector<int>& order = job_plan_.request_input;
  const auto port = std::find(order.begin(), order.end(), chunk->input) - order.begin();
  const Stopwatch stopwatch(times_.compute);
  execution.Feed(team, static_cast<int>(port), chunk->box, data);
  return true;
}

// Returns whether there is a next chunk.
bool InputFeeder::TakeChunk() {
  if (next_chunk_) return true;
  Inbox::Taken taken = inbox_.Take();
  if (taken.wants_more) observer_.OnInputWanted();
  if (taken.chunk) next_chunk_ = std::make_unique<InputChunk>(std::move(*taken.chunk));
  return next_chunk_ != nullptr;
}

std::byte* InputFeeder::Staging(int64_t bytes) {
  if (!staging_ || staging_->size() < bytes) {
    staging_.reset();
    staging_ = engine_.buffers().Borrow(bytes);
  }
  return staging_->data();
}

}  // namespace cuboid::server
