#include "kernels/base/memory.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "kernels/base/mappings.h"
#include "kernels/base/shape.h"
#include "kernels/base/status.h"

namespace cuboid {
namespace {

constexpr int64_t kPooledFrom = int64_t{256} << 10;
constexpr size_t kMaxIdleBuffers = 64;

#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kMappedFrom = kMaxSize;  // The sanitizer guards only the heap.
#else
constexpr int64_t kMappedFrom = kPooledFrom;
#endif

std::byte* Allocate(int64_t size) {
  if (size >= kMappedFrom) return Map(size);
  void* data = nullptr;
  if (posix_memalign(&data, kCacheLine, std::max<int64_t>(size, 1)) != 0) return nullptr;
  return static_cast<std::byte*>(data);
}

}  // namespace

Buffer::Buffer(int64_t size) : data_(Allocate(size), Free{size}) {
  if (!data_)
    Fail(StatusCode::kResourceExhausted, "out of memory for a buffer of ", size, " bytes");
}

void Buffer::Free::operator()(std::byte* data) const {
  if (size >= kMappedFrom) {
    Unmap(data, size);
  } else {
    std::free(data);
  }
}

int64_t BufferPool::Footprint(int64_t size) {
  // Sizes fall into 32 classes per doubling, so that similar requests share buffers.
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 32);
  return RoundUp(size, std::max(step, kCacheLine));
}

std::shared_ptr<Buffer> BufferPool::Borrow(int64_t size) {
  if (size < kPooledFrom) return std::make_shared<Buffer>(size);
  size = Footprint(size);
  auto buffer = std::make_unique<Buffer>();
  std::list<Buffer> dropped;
  {
    const std::scoped_lock lock(mutex_);
    const auto match = std::find_if(idle_.begin(), idle_.end(),
                                    [&](const Buffer& idle) { return idle.size() == size; });
    if (match != idle_.end()) {
      *buffer = std::move(*match);
      idle_.erase(match);
      idle_bytes_ -= size;
    }
    lent_bytes_ += size;
    dropped = TrimLocked();
  }
  dropped.clear();
  try {
    if (buffer->data() == nullptr) *buffer = Buffer(size);
  } catch (const Error&) {
    const std::scoped_lock lock(mutex_);
    lent_bytes_ -= size;
    throw;
  }
  return {buffer.release(), [this](Buffer* lent) { GiveBack(lent); }};
}

void BufferPool::SetCapacity(int64_t capacity) {
  std::list<Buffer> dropped;
  const std::scoped_lock lock(mutex_);
  capacity_ = capacity;
  dropped = TrimLocked();
}

void BufferPool::DropIdle() {
  std::list<Buffer> dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(idle_);
  idle_bytes_ = 0;
}

int64_t BufferPool::idle_bytes() const {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

int64_t BufferPool::lent_bytes() const {
  const std::scoped_lock lock(mutex_);
  return lent_bytes_;
}

void BufferPool::GiveBack(Buffer* buffer) {
  const std::unique_ptr<Buffer> owned(buffer);
  std::list<Buffer> dropped;
  const std::scoped_lock lock(mutex_);
  lent_bytes_ -= buffer->size();
  idle_bytes_ += buffer->size();
  idle_.push_front(std::move(*buffer));
  dropped = TrimLocked();
}

std::list<Buffer> BufferPool::TrimLocked() {
  std::list<Buffer> dropped;
  while (!idle_.empty() &&
         (lent_bytes_ + idle_bytes_ > capacity_ || idle_.size() > kMaxIdleBuffers)) {
    idle_bytes_ -= idle_.back().size();
    dropped.splice(dropped.end(), idle_, std::prev(idle_.end()));
  }
  return dropped;
}

}  // namespace cuboid
