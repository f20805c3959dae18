#include "kernels/ops/rearrange/pieces.h"

#include <algorithm>
#include <utility>

namespace cuboid {
namespace {

// The values that a digit takes in a box that is a product of ranges of digits.
Range DigitRange(const Digit& digit, const Box& box) {
  if (digit.size == 1) return {0, 1};
  const int64_t first = box.offset[digit.axis];
  const int64_t last = first + box.shape[digit.axis] - 1;
  return {first / digit.weight % digit.size, last / digit.weight % digit.size + 1};
}

// How much of the start of `batch` is a product of ranges of the digits on axis 0.
int64_t AlignedLength(const std::vector<Dimension>& dimensions, Range batch) {
  int64_t length = 1;
  for (const Dimension& dimension : dimensions) {
    for (const Digit& digit : {dimension.from.major, dimension.from.minor}) {
      if (digit.axis != 0 || batch.begin % digit.weight != 0) continue;
      const int64_t room = digit.size - batch.begin / digit.weight % digit.size;
      length = std::max(length, std::min(room, batch.size() / digit.weight) * digit.weight);
    }
  }
  return length;
}

void MoveTo(Walk& walk, const Placement& placement, int64_t index) {
  index += placement.shift;
  walk.origin[placement.major.axis] += index / placement.minor.size * placement.major.weight;
  walk.origin[placement.minor.axis] += index % placement.minor.size * placement.minor.weight;
}

// A step is a whole number of major units, or stays within one.
void AddLoop(Walk& walk, const Placement& placement, int64_t step) {
  const bool major = step % placement.minor.size == 0;
  const Digit& digit = major ? placement.major : placement.minor;
  walk.axes.push_back(digit.axis);
  walk.steps.push_back((major ? step / placement.minor.size : step) * digit.weight);
}

// The input's axes in the order in which the output lays them out, slowest first.
AxisOrder OutputOrder(const Rearrangement& rearrangement) {
  std::vector<std::pair<int, int>> places;
  for (const auto& [size, from, to] : rearrangement.dimensions) {
    const bool vectorized = to.minor.size > 1 && !to.in_batch();
    const int place = vectorized ? to.minor.axis : to.major.axis;
    places.emplace_back(2 * place, from.major.axis);
    if (from.minor.size > 1) places.emplace_back(2 * place + 1, from.minor.axis);
  }
  std::sort(places.begin(), places.end());
  AxisOrder order;
  for (const auto& [place, axis] : places) order.push_back(axis);
  return order;
}

// Grows `box` until it holds runs of `wanted` elements, when the axes are laid out in `order`.
void Grow(Shape& box, const Shape& region, const AxisOrder& order, int64_t wanted,
          int64_t max_elements) {
  for (auto axis = order.rbegin(); axis != order.rend() && wanted > 1; ++axis) {
    int64_t& size = box[*axis];
    const int64_t room = max_elements / (ElementCount(box) / size);
    size = std::max(size, std::min({region[*axis], wanted, room}));
    if (size < region[*axis]) return;
    wanted = CeilDiv(wanted, size);
  }
}

}  // namespace

int64_t Walk::Offset(const Shape& corner, const Shape& strides) const {
  int64_t offset = 0;
  for (size_t axis = 0; axis < origin.size(); ++axis) {
    offset += (origin[axis] - corner[axis]) * strides[axis];
  }
  return offset;
}

Shape Walk::Strides(const Shape& strides) const {
  Shape result = steps;
  for (size_t loop = 0; loop < result.size(); ++loop) result[loop] *= strides[axes[loop]];
  return result;
}

Box Piece::Target() const {
  Box box = {to.origin, Shape(to.origin.size(), 1)};
  for (size_t loop = 0; loop < counts.size(); ++loop) {
    box.shape[to.axes[loop]] += (counts[loop] - 1) * to.steps[loop];
  }
  return box;
}

PieceCursor::Cut::Cut(const Dimension& dimension, const Box& box, bool as_boxes)
    : dimension_(&dimension),
      major_(DigitRange(dimension.from.major, box)),
      minor_(DigitRange(dimension.from.minor, box)),
      by_phase_(as_boxes && dimension.to.in_batch()) {
  const int64_t from_radix = dimension.from.minor.size;
  const int64_t to_radix = dimension.to.minor.size;
  if (from_radix > 1 && (minor_.size() < from_radix || to_radix > 1)) intervals_ = major_.size();
  if (by_phase_) {
    parts_ = std::min(to_radix, major_.size());
  } else if (from_radix > 1 || to_radix > 1) {
    parts_ = 3;
  }
  Seek(0);
}

bool PieceCursor::Cut::Advance() {
  if (Seek(index_ + 1)) return true;
  Seek(0);
  return false;
}

bool PieceCursor::Cut::Seek(int64_t index) {
  for (index_ = index; index_ < intervals_ * parts_; ++index_) {
    segment_ = At(index_);
    if (segment_.count > 0 && segment_.run > 0) return true;
  }
  segment_ = {};
  return false;
}

PieceCursor::Segment PieceCursor::Cut::At(int64_t index) const {
  const auto& [size, from, to] = *dimension_;
  const int64_t first_major = major_.begin + index / parts_;
  const int64_t last_major = intervals_ > 1 ? first_major : major_.end - 1;
  const int64_t begin =
      std::max<int64_t>(first_major * from.minor.size + minor_.begin - from.shift, 0);
  const int64_t end = std::min(last_major * from.minor.size + minor_.end - from.shift, size);
  if (begin >= end) return {};

  const int64_t part = index % parts_;
  const Placement& divided = to.minor.size > 1 ? to : from;
  const int64_t radix = divided.minor.size;
  if (by_phase_) return {begin + part, (end - begin - part + radix - 1) / radix, radix, 1};
  if (parts_ == 1) return {begin, 1, 1, end - begin};
  // A partial block, the whole blocks, and another partial block.
  const int64_t body = std::min(RoundUp(begin + divided.shift, radix) - divided.shift, end);
  const int64_t blocks = (end - body) / radix;
  const int64_t tail = body + blocks * radix;
  if (part == 0) return {begin, 1, 1, body - begin};
  if (part == 1) return {body, blocks, radix, radix};
  return {tail, 1, 1, end - tail};
}

PieceCursor::PieceCursor(const Rearrangement& rearrangement, Box box, bool as_boxes)
    : rearrangement_(&rearrangement), rest_(std::move(box)), as_boxes_(as_boxes) {}

std::optional<Piece> PieceCursor::Next() {
  while (block_done_) {
    if (!StartNextBlock()) return std::nullopt;
  }
  Piece piece = {.from = {.origin = Shape(rearrangement_->input.rank())},
                 .to = {.origin = Shape(rearrangement_->output.rank())}};
  for (size_t i = 0; i < cuts_.size(); ++i) {
    const Dimension& dimension = rearrangement_->dimensions[i];
    const Segment& segment = cuts_[i].segment();
    MoveTo(piece.from, dimension.from, segment.first);
    MoveTo(piece.to, dimension.to, segment.first);
    for (const auto& [count, step] : {std::pair(segment.count, segment.step), {segment.run, 1}}) {
      if (count == 1) continue;
      piece.counts.push_back(count);
      AddLoop(piece.from, dimension.from, step);
      AddLoop(piece.to, dimension.to, step);
    }
  }
  block_done_ = true;
  for (auto cut = cuts_.rbegin(); cut != cuts_.rend() && block_done_; ++cut) {
    block_done_ = !cut->Advance();
  }
  return piece;
}

bool PieceCursor::StartNextBlock() {
  if (std::exchange(started_, true) && (rest_.shape.empty() || rest_.shape[0] == 0)) return false;
  Box block = rest_;
  if (!block.shape.empty()) {
    block.shape[0] = AlignedLength(rearrangement_->dimensions,
                                   {rest_.offset[0], rest_.offset[0] + rest_.shape[0]});
    rest_.offset[0] += block.shape[0];
    rest_.shape[0] -= block.shape[0];
  }
  cuts_.clear();
  for (const Dimension& dimension : rearrangement_->dimensions) {
    cuts_.emplace_back(dimension, block, as_boxes_);
  }
  block_done_ = std::any_of(cuts_.begin(), cuts_.end(),
                            [](const Cut& cut) { return cut.segment().count == 0; });
  return true;
}

PadRegions FindPadRegions(const Rearrangement& rearrangement) {
  PadRegions pads = {{.input = {rearrangement.input.type}, .output = rearrangement.output}};
  Shape& padded = pads.rearrangement.input.shape;
  for (const Dimension& dimension : rearrangement.dimensions) {
    const int64_t extent = dimension.to.extent();
    pads.rearrangement.dimensions.push_back({.size = extent,
                                             .from = {{static_cast<int>(padded.size()), extent}},
                                             .to = {dimension.to.major, dimension.to.minor}});
    padded.push_back(extent);
  }
  // Each axis in turn gives up its two margins.
  Box inside = WholeBox(padded);
  for (size_t axis = 0; axis < padded.size(); ++axis) {
    const Dimension& dimension = rearrangement.dimensions[axis];
    const int64_t begin = dimension.to.shift;
    for (const Range margin : {Range{0, begin}, Range{begin + dimension.size, padded[axis]}}) {
      inside.offset[axis] = margin.begin;
      inside.shape[axis] = margin.size();
      if (ElementCount(inside.shape) > 0) pads.boxes.push_back(inside);
    }
    inside.offset[axis] = begin;
    inside.shape[axis] = dimension.size;
  }
  return pads;
}

bool GathersFromBatch(const Rearrangement& rearrangement) {
  return std::any_of(rearrangement.dimensions.begin(), rearrangement.dimensions.end(),
                     [](const Dimension& dimension) { return dimension.from.in_batch(); });
}

Shape PreferredBoxShape(const Rearrangement& rearrangement, const Shape& region,
                        int64_t max_elements) {
  Shape box(region.size(), 1);
  const int64_t elements = ElementCount(region);
  if (elements == 0) return box;
  if (elements <= max_elements) return region;
  AxisOrder input_order = IdentityOrder(region.size());
  if (GathersFromBatch(rearrangement)) {
    std::rotate(input_order.begin(), input_order.begin() + 1, input_order.end());
    return ContiguousBoxShape(region, input_order, max_elements);
  }
  const AxisOrder output_order = OutputOrder(rearrangement);
  for (int64_t wanted = 2; wanted < 2 * max_elements; wanted *= 2) {
    Grow(box, region, input_order, wanted, max_elements);
    Grow(box, region, output_order, wanted, max_elements);
  }
  // Cuts that fall between cache lines, where that costs little of the box.
  for (size_t axis = 0; axis < box.size(); ++axis) {
    if (box[axis] < region[axis] && box[axis] > 4 * kCacheLine) box[axis] -= box[axis] % kCacheLine;
  }
  return box;
}

}  // namespace cuboid
