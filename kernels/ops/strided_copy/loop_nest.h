// A strided copy reduced to its essential loops, and the ways of running one. Nothing here
// allocates, because most copies are small.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/base/parallel.h"
#include "kernels/base/shape.h"
#include "kernels/simd/copy_kernels.h"

namespace cuboid::copy {

// Strides are in bytes.
struct Loop {
  int64_t count;
  int64_t source;
  int64_t target;
};

inline constexpr Loop kOnce = {1, 0, 0};

struct Offsets {
  int64_t source = 0;
  int64_t target = 0;
};

// Nested loops, the innermost first.
class Loops {
 public:
  // Loops of at least 2 whose product is at most kMaxSize, and two over tiles.
  static constexpr int kCapacity = 58;

  Loops() {}  // NOLINT(modernize-use-equals-default): that would zero the whole array.
  Loops(const Loops& other) : size_(other.size_) { std::copy(other.begin(), other.end(), begin()); }
  Loops& operator=(const Loops&) = delete;

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Loop* begin() { return loops_.data(); }
  Loop* end() { return begin() + size_; }
  const Loop* begin() const { return loops_.data(); }
  const Loop* end() const { return begin() + size_; }
  Loop& operator[](int index) { return loops_[index]; }
  const Loop& operator[](int index) const { return loops_[index]; }

  void Insert(int index, const Loop& loop) {
    std::copy_backward(begin() + index, end(), end() + 1);
    loops_[index] = loop;
    ++size_;
  }
  void Append(const Loop& loop) { loops_[size_++] = loop; }
  Loop Take(int index) {
    const Loop loop = loops_[index];
    std::copy(begin() + index + 1, end(), begin() + index);
    --size_;
    return loop;
  }

  // The index of the loop with the given stride, or -1.
  int Find(int64_t Loop::*side, int64_t stride) const;
  int64_t iterations() const;
  Offsets At(int64_t iteration) const;
  // Orders the loops so that the source is read as nearly in sequence as it can be.
  void SortBySource();

 private:
  std::array<Loop, kCapacity> loops_;
  int size_ = 0;
};

struct LoopNest {
  const CopyKernels* kernels;
  const std::byte* source;
  std::byte* target;
  // The bytes that stay together.
  int64_t unit;
  // In the order of the target.
  Loops loops;
  int64_t bytes;
  bool target_is_cold;
  bool has_few_line_buffers;
};

// Shorter runs of a cold target have too many partial cache lines to stream.
inline constexpr int64_t kMinStreamedRun = 192;
// The most places that the hardware can fetch ahead from at once.
inline constexpr int64_t kMaxStreams = 32;

// Calls body(range) for ranges that cover [0, tiles), on as many threads as the nest is worth.
template <typename Body>
void ForTiles(const Team& team, const LoopNest& nest, int64_t tiles, const Body& body) {
  constexpr int64_t kMinTaskBytes = int64_t{96} << 10;
  constexpr int64_t kMaxTaskBytes = int64_t{1} << 20;
  const int64_t task_bytes =
      std::clamp(nest.bytes / (int64_t{8} * team.threads), kMinTaskBytes, kMaxTaskBytes);
  const int64_t tasks = std::clamp<int64_t>(nest.bytes / task_bytes, 1, tiles);
  ParallelFor(team, tasks, [&](int64_t task, int /*thread*/) {
    body(EvenPart(tiles, tasks, task));
    if (nest.target_is_cold) nest.kernels->fence();
  });
}

// The partial lines at the ends of streamed runs take ordinary stores, which would wait for memory.
void PrefetchEnds(const UnitRows& runs);

// Whether one loop is contiguous in the source and another in the target, in elements that a
// register transposition takes.
bool CanTranspose(const LoopNest& nest);
void RunTransposed(const Team& team, const LoopNest& nest);

// Returns false, having done nothing, unless the target's rows repeat a short pattern.
bool TryShuffled(const Team& team, const LoopNest& nest);

// Takes any nest.
void RunUnits(const Team& team, const LoopNest& nest);

}  // namespace cuboid::copy
