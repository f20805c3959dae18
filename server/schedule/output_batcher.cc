#include "server/schedule/output_batcher.h"

namespace cuboid::server {

std::byte* OutputBatcher::Open(int output, const Box& box) {
  if (!buffer_) buffer_ = pool_.Borrow(batch_bytes_);
  const int64_t bytes = BoxBytes(plan_.outputs[output].spec, box);
  if (used_ + bytes > batch_bytes_) {
    Fail(StatusCode::kInternal, "one step produced more than one message of results");
  }
  std::byte* const data = buffer_->data() + std::exchange(used_, used_ + bytes);
  if (bytes > 0) pieces_.push_back({output, box, {data, static_cast<size_t>(bytes)}});
  return data;
}

std::pair<std::vector<OutputBatch::Piece>, std::shared_ptr<Buffer>> OutputBatcher::Take() {
  used_ = 0;
  return {std::exchange(pieces_, {}), std::move(buffer_)};
}

}  // namespace cuboid::server
