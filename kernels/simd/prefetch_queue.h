// Memory that a kernel will want next. Its matrix products fetch it a line at a time as they go,
// when the memory bus is otherwise idle.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace cuboid {

struct PrefetchQueue {
  struct Span {
    const float* begin;
    const float* end;
  };
  std::array<Span, 256> spans;
  size_t size = 0;
  size_t next = 0;
  int64_t floats = 0;
  // The floats to fetch with each step of a register tile, at most a cache line.
  int64_t pace = 0;

  void Clear() { size = next = floats = 0; }
  // What does not fit is simply not fetched early.
  void Add(const float* begin, const float* end) {
    if (size == spans.size()) return;
    spans[size++] = {begin, end};
    floats += end - begin;
  }
  // A burst would stall the products, so the fetching lasts about as long as they do.
  void SpreadOver(int64_t steps) {
    pace = std::min<int64_t>(floats / std::max<int64_t>(steps, 1) + 1, 16);
  }

  // Where the floats for the next `steps` start, or `idle` if the queue is empty.
  [[gnu::always_inline]] const float* Take(int64_t steps, const float* idle) {
    if (next == size) return idle;
    Span& span = spans[next];
    const float* first = span.begin;
    if (span.end - first > steps * pace) {
      span.begin += steps * pace;
    } else {
      ++next;
    }
    return first;
  }
};

}  // namespace cuboid
