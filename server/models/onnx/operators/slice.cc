// Operators that cut, pad, repeat or join tensors along their axes.
#include <algorithm>
#include <utility>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

Values Tile(const BoundNode& call) {
  const Value& x = call[0];
  const Shape repeats = call.Integers(1);
  Require(repeats.size() == x.shape.size(), "there must be one repeat count for each axis");
  std::vector<AxisMap> maps;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t length = x.shape[axis];
    Require(repeats[axis] >= 0, "the repeat counts ", repeats, " may not be negative");
    maps.push_back(PadMap(length, 0, CheckedMul(length, repeats[axis] - 1), PadMode::kWrap));
  }
  return {call.builder.Remap(x, maps)};
}

// The axes that an optional input lists, or else the first `count`.
AxisOrder ListedAxes(const BoundNode& call, size_t input, size_t count) {
  const int rank = call[0].rank();
  if (call.Has(input)) return AxesOf(call.Integers(input), rank);
  return IdentityOrder(std::min<size_t>(count, rank));
}

Values Pad(const BoundNode& call) {
  const Value& x = call[0];
  const Shape pads = call.Integers(1);
  const AxisOrder axes = ListedAxes(call, 3, x.shape.size());
  Require(pads.size() == 2 * axes.size(), "there must be two pads for each of ", axes.size(),
          " axes, not ", pads.size(), " in all");
  const auto mode = static_cast<PadMode>(call.Choice("mode"));
  std::vector<AxisMap> maps = IdentityMaps(x.shape);
  for (size_t i = 0; i < axes.size(); ++i) {
    maps[axes[i]] = PadMap(x.shape[axes[i]], pads[i], pads[axes.size() + i], mode);
  }
  if (!call.Has(2) || ElementCount(call[2].shape) == 0) return {call.builder.Remap(x, maps)};
  const ConstantPtr fill = call.builder.Read(Reshape(call[2], {}), x.type);
  return {call.builder.Remap(x, maps, fill->values<std::byte>())};
}

Values Slice(const BoundNode& call) {
  const Value& x = call[0];
  const Shape starts = call.Integers(1);
  const Shape ends = call.Integers(2);
  const AxisOrder axes = ListedAxes(call, 3, starts.size());
  const Shape steps = call.Has(4) ? call.Integers(4) : Shape(starts.size(), 1);
  Require(
      ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
      "the starts, ends, axes and steps differ in number");
  std::vector<AxisMap> maps = IdentityMaps(x.shape);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t length = x.shape[axes[i]];
    const int64_t step = std::clamp(steps[i], -kMaxSize, kMaxSize);
    Require(step != 0, "a step may not be 0");
    const int64_t last = step > 0 ? length : length - 1;
    const int64_t start = Bound(starts[i], length, 0, last);
    const int64_t end = Bound(ends[i], length, step > 0 ? 0 : -1, last);
    const int64_t reach = std::clamp<int64_t>(step > 0 ? end - start : start - end, 0, length);
    maps[axes[i]] = SliceMap(length, start, step, CeilDiv(reach, std::abs(step)));
  }
  return {call.builder.Remap(x, maps)};
}

Values Split(const BoundNode& call) {
  const Value& x = call[0];
  const int axis = AxisOf(call.Get<int64_t>("axis"), x.rank());
  const int64_t length = x.shape[axis];
  const int64_t count = std::ssize(call.node.outputs);
  Require(call.Get("num_outputs", count) == count, "'num_outputs' is not the number of outputs");
  Shape sizes = call.Integers(1, "split");
  if (sizes.empty()) {
    Require(call.opset >= 18 || length % count == 0, "an axis of ", length, " has no ", count,
            " equal parts");
    sizes.assign(count, CeilDiv(length, count));
    sizes.back() = length - sizes[0] * (count - 1);
  }
  int64_t total = 0;
  for (const int64_t size : sizes) total = CheckedAdd(total, size);
  Require(std::ssize(sizes) == count && total == length &&
              *std::min_element(sizes.begin(), sizes.end()) >= 0,
          "the sizes ", sizes, " do not split an axis of ", length, " into ", count, " parts");
  Values parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    parts.push_back(Part(call.builder, x, axis, std::exchange(start, start + size), size));
  }
  return parts;
}

Values Concat(const BoundNode& call) {
  Values parts;
  for (size_t i = 0; i < call.inputs.size(); ++i) parts.push_back(call[i]);
  return {Concatenate(call.builder, parts, call.Get<int64_t>("axis"))};
}

}  // namespace

int64_t Bound(int64_t index, int64_t length, int64_t low, int64_t high) {
  return std::max(std::min(index < 0 ? index + length : index, high), low);
}

Value Part(Builder& builder, const Value& x, int axis, int64_t start, int64_t size) {
  std::vector<AxisMap> maps = IdentityMaps(x.shape);
  maps[axis] = SliceMap(x.shape[axis], start, 1, size);
  return builder.Remap(x, maps);
}

Value Concatenate(Builder& builder, const Values& inputs, int64_t axis_from_either_end) {
  const int rank = inputs[0].rank();
  const int axis = AxisOf(axis_from_either_end, rank);
  Shape shape = inputs[0].shape;
  shape[axis] = 0;
  Values parts;
  for (const Value& part : inputs) {
    Shape others = part.shape;
    if (part.rank() == rank) others[axis] = shape[axis];
    Require(part.type == inputs[0].type && others == shape,
            "the inputs must have one type, and the same sizes on every axis but ", axis);
    shape[axis] = CheckedAdd(shape[axis], part.shape[axis]);
    if (part.shape[axis] > 0) parts.push_back(builder.Settled(part));
  }
  if (parts.empty()) return inputs[0];

  std::vector<ValueId> ids;
  // A part of one channel fits any layout, so it counts only if no other has a say.
  const auto has_a_say = [&](const Value& part) {
    return part.shape[axis] > 1 && !builder.IsConstant(part);
  };
  const bool some_have_a_say = std::ranges::any_of(parts, has_a_say);
  if (axis == 1 && std::ranges::any_of(parts, [&](const Value& part) {
        return builder.IsVolume(part) && (has_a_say(part) || !some_have_a_say);
      })) {
    for (const Value& part : parts) ids.push_back(builder.Volume(part));
    return builder.WrapVolume(builder.graph().AddConcat(ids), rank);
  }
  // The graph joins along the last axis, so the axes from this one on are merged into it.
  const AxisOrder order = builder.LeadingOrder(parts, rank);
  const int place = InverseOrder(order)[axis];
  for (const Value& part : parts) {
    Shape merged = Permute(part.shape, order);
    const int64_t run = ElementCount(std::span(merged).subspan(place));
    std::fill(merged.begin() + place, merged.end(), 1);
    merged.back() = run;
    ids.push_back(builder.graph().AddReshape(builder.Sequenced(part, order), merged));
  }
  return {inputs[0].type, shape, builder.graph().AddConcat(ids), shape, order};
}

template <>
Rules RulesIn<"slice">() {
  using enum AttributeRule::Kind;
  return {
      {"Concat", "T+", Concat, {{.name = "axis", .required = true}}},
      // In the order of PadMode.
      {"Pad", "TSss", Pad, {{"mode", kText, {"constant", "edge", "reflect", "wrap"}}}},
      {"Slice", "TSSss", Slice},
      {.op = "Split",
       .inputs = "Ts",
       .lower = Split,
       .attributes = {{"axis"}, {"num_outputs"}, {"split", kIntegers}},
       .many_outputs = true},
      {"Tile", "TS", Tile},
  };
}

}  // namespace cuboid::importer
