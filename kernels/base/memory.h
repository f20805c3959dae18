// Aligned memory, and a pool that keeps large blocks so that repeated requests take no page faults.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

namespace cuboid {

inline constexpr int64_t kCacheLine = 64;

// Uninitialised bytes that start on a cache line. Large buffers ask for huge pages, and go back
// to the operating system when freed. Throws RESOURCE_EXHAUSTED if there is no memory.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size);

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().size : 0; }

 private:
  struct Free {
    int64_t size;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
};

// Thread-safe. Idle buffers are dropped, oldest first, to keep lent and idle bytes together within
// the capacity. The pool itself refuses nothing: admission decides how much is lent.
class BufferPool {
 public:
  explicit BufferPool(int64_t capacity) : capacity_(capacity) {}

  // Lends at least `size` bytes until the pointer's last copy dies, which the pool must outlive.
  // They hold whatever their last user left there.
  std::shared_ptr<Buffer> Borrow(int64_t size);

  // What Borrow(size) takes out of the capacity.
  static int64_t Footprint(int64_t size);

  // Drops idle buffers if the new capacity calls for it.
  void SetCapacity(int64_t capacity);
  // For a caller who will not ask for the same sizes again.
  void DropIdle();
  int64_t idle_bytes() const;
  int64_t lent_bytes() const;

 private:
  void GiveBack(Buffer* buffer);
  // Returns what it dropped, for the caller to free outside the lock.
  std::list<Buffer> TrimLocked();

  mutable std::mutex mutex_;
  int64_t capacity_;
  int64_t lent_bytes_ = 0;
  int64_t idle_bytes_ = 0;
  std::list<Buffer> idle_;  // Newest first.
};

}  // namespace cuboid
