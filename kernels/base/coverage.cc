#include "kernels/base/coverage.h"

#include <iterator>

#include "kernels/base/status.h"

namespace cuboid {

Coverage::Coverage(const Shape& tensor, const AxisOrder& order)
    : tensor_(tensor), order_(order), elements_(ElementCount(tensor)) {}

void Coverage::Add(const Box& box) {
  RequireInside(box, tensor_);
  const int64_t elements = ElementCount(box.shape);
  if (elements == 0) return;
  const Shape tensor = Permute(tensor_, order_);
  const Shape offset = Permute(box.offset, order_);
  const Shape shape = Permute(box.shape, order_);
  const Shape strides = DenseStrides(tensor);

  int64_t first = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) first += offset[axis] * strides[axis];
  size_t outer_axes = shape.size();
  int64_t run = 1;
  while (outer_axes > 0) {
    run *= shape[--outer_axes];
    if (shape[outer_axes] != tensor[outer_axes]) break;
  }
  for (int64_t index = 0; index < elements / run; ++index) {
    int64_t begin = first;
    int64_t rest = index;
    for (size_t axis = outer_axes; axis-- > 0; rest /= shape[axis]) {
      begin += rest % shape[axis] * strides[axis];
    }
    AddRun({begin, begin + run}, box);
  }
}

int64_t Coverage::prefix() const {
  return !runs_.empty() && runs_.begin()->first == 0 ? runs_.begin()->second : 0;
}

int64_t Coverage::reach() const { return runs_.empty() ? 0 : runs_.rbegin()->second; }

void Coverage::AddRun(Range run, const Box& box) {
  auto next = runs_.lower_bound(run.begin);
  const auto previous = next == runs_.begin() ? runs_.end() : std::prev(next);
  Require((next == runs_.end() || next->first >= run.end) &&
              (previous == runs_.end() || previous->second <= run.begin),
          "the chunk at ", box.offset, " of shape ", box.shape, " overlaps an earlier one");
  if (next != runs_.end() && next->first == run.end) {
    run.end = next->second;
    next = runs_.erase(next);
  }
  if (previous != runs_.end() && previous->second == run.begin) {
    previous->second = run.end;
    return;
  }
  Require(runs_.size() < kMaxRuns, "the chunks so far leave more than ", kMaxRuns,
          " gaps; send boxes in the shape and order that the server asked for");
  runs_.emplace_hint(next, run.begin, run.end);
}

}  // namespace cuboid
