// Tracks which elements of a tensor have arrived, so that none comes twice or never.
#pragma once

#include <cstdint>
#include <map>

#include "kernels/base/box.h"
#include "kernels/base/shape.h"

namespace cuboid {

class Coverage {
 public:
  // The most separate runs of elements that may be waiting for their neighbours at one time.
  static constexpr size_t kMaxRuns = size_t{1} << 16;

  // Elements are counted with the axes laid out in `order`, slowest first. Boxes that are
  // contiguous in that order cost the least.
  Coverage(const Shape& tensor, const AxisOrder& order);

  // Throws INVALID_ARGUMENT if the box is not inside the tensor or repeats an element.
  void Add(const Box& box);

  // How many elements have arrived without a gap before them.
  int64_t prefix() const;
  // One past the furthest element that has arrived.
  int64_t reach() const;
  bool complete() const { return prefix() == elements_; }

 private:
  void AddRun(Range run, const Box& box);

  Shape tensor_;
  AxisOrder order_;
  int64_t elements_;
  std::map<int64_t, int64_t> runs_;  // From begin to end; no two touch.
};

}  // namespace cuboid
