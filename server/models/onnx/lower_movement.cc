// Operators that move data, or only describe it anew.
#include <algorithm>
#include <utility>

#include "kernels/ops/index/gather.h"
#include "server/models/onnx/rules.h"

namespace cuboid::importer {
namespace {

Values Identity(const Call& call) { return {call[0]}; }

void CheckCast(const NetworkNode& node) {
  InContext("the attribute 'to'", [&] { DataTypeFromOnnx(node.Get<int64_t>("to")); });
}

Values Cast(const Call& call) {
  return {call.builder.Cast(call[0], DataTypeFromOnnx(call.Get<int64_t>("to")))};
}

Values CastLike(const Call& call) { return {call.builder.Cast(call[0], call[1].type)}; }

// Counts a negative index from the end, then clamps it.
int64_t Bound(int64_t index, int64_t length, int64_t low, int64_t high) {
  return std::max(std::min(index < 0 ? index + length : index, high), low);
}

Values ShapeOf(const Call& call) {
  const Shape& shape = call[0].shape;
  const int64_t rank = call[0].rank();
  const int64_t begin = Bound(call.Get<int64_t>("start"), rank, 0, rank);
  const int64_t end = Bound(call.Get("end", rank), rank, begin, rank);
  return {call.builder.Integers({shape.begin() + begin, shape.begin() + end})};
}

Values ConstantOfShape(const Call& call) {
  const auto tensor = call.Get<ConstantPtr>("value");
  const Value element = tensor ? call.builder.Constant(tensor, tensor->spec().shape)
                               : call.builder.Scalar(DataType::kFp32, 0);
  return {call.builder.Expand(Reshape(element, {}), call.Integers(0))};
}

Values ReshapeTo(const Call& call) {
  const Shape asked = call.Integers(1);
  RequireRank(asked);
  Shape shape = asked;
  for (size_t axis = 0; axis < shape.size() && !call.Flag("allowzero"); ++axis) {
    if (shape[axis] == 0) shape[axis] = call[0].shape[AxisOf(axis, call[0].rank())];
  }
  if (const auto open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    const int64_t known = ElementCount(shape);
    const int64_t elements = ElementCount(call[0].shape);
    Require(known > 0 && elements % known == 0, "the shape ", call[0].shape, " cannot become ",
            asked);
    *open = elements / known;
  }
  return {Reshape(call[0], shape)};
}

Values Flatten(const Call& call) {
  const Value& x = call[0];
  const int64_t asked = call.Get<int64_t>("axis", 1);
  const int axis = asked == x.rank() ? x.rank() : AxisOf(asked, x.rank());
  const std::span<const int64_t> sizes = x.shape;
  return {Reshape(x, {ElementCount(sizes.first(axis)), ElementCount(sizes.subspan(axis))})};
}

Values Squeeze(const Call& call) {
  const Value& x = call[0];
  const AxisOrder axes = AxesOf(call.Integers(1, "axes"), x.rank());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool listed = std::count(axes.begin(), axes.end(), axis) > 0;
    Require(!listed || x.shape[axis] == 1, "axis ", axis, " does not have length 1");
    if (axes.empty() ? x.shape[axis] != 1 : !listed) shape.push_back(x.shape[axis]);
  }
  return {Reshape(x, shape)};
}

Values Unsqueeze(const Call& call) {
  const Shape asked = call.Integers(1, "axes");
  RequireRank(asked);
  AxisOrder axes = AxesOf(asked, call[0].rank() + static_cast<int>(asked.size()));
  std::sort(axes.begin(), axes.end());
  Shape shape = call[0].shape;
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return {Reshape(call[0], shape)};
}

Values Transpose(const Call& call) {
  AxisOrder permutation = AxesOf(call.Get<Shape>("perm"), call[0].rank());
  if (permutation.empty()) {
    permutation = IdentityOrder(call[0].shape.size());
    std::reverse(permutation.begin(), permutation.end());
  }
  Require(permutation.size() == call[0].shape.size(), "'perm' must name every axis");
  return {call.builder.Transpose(call[0], permutation)};
}

Values Expand(const Call& call) { return {call.builder.Expand(call[0], call.Integers(1))}; }

Values Tile(const Call& call) {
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
AxisOrder ListedAxes(const Call& call, size_t input, size_t count) {
  const int rank = call[0].rank();
  if (call.Has(input)) return AxesOf(call.Integers(input), rank);
  return IdentityOrder(std::min<size_t>(count, rank));
}

Values Pad(const Call& call) {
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

Values Slice(const Call& call) {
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

Value Part(Builder& builder, const Value& x, int axis, int64_t start, int64_t size) {
  std::vector<AxisMap> maps = IdentityMaps(x.shape);
  maps[axis] = SliceMap(x.shape[axis], start, 1, size);
  return builder.Remap(x, maps);
}

Values Split(const Call& call) {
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

Values Gather(const Call& call) {
  Builder& builder = call.builder;
  const Value& x = call[0];
  const Value& indices = call[1];
  const int axis = AxisOf(call.Get<int64_t>("axis"), x.rank());
  Require(!IsFloat(indices.type), "the indices must be integers");
  if (indices.rank() == 0 && builder.IsConstant(indices)) {
    const int64_t length = x.shape[axis];
    const int64_t index = call.Integers(1)[0];
    Require(index >= -length && index < length, "the index ", index,
            " is outside an axis of length ", length);
    Shape shape = x.shape;
    shape.erase(shape.begin() + axis);
    return {Reshape(Part(builder, x, axis, Bound(index, length, 0, length), 1), shape)};
  }
  const ValueId id = builder.graph().Add(
      op::Gather{axis}, {builder.Plain(x), builder.Plain(builder.Cast(indices, DataType::kInt64))});
  return {builder.Wrap(id, IdentityOrder(builder.graph().spec(id).shape.size()))};
}

Values Concat(const Call& call) {
  Builder& builder = call.builder;
  const int rank = call[0].rank();
  const int axis = AxisOf(call.Get<int64_t>("axis"), rank);
  Shape shape = call[0].shape;
  shape[axis] = 0;
  Values parts;
  for (const std::optional<Value>& part : call.inputs) {
    Shape others = part->shape;
    if (part->rank() == rank) others[axis] = shape[axis];
    Require(part->type == call[0].type && others == shape,
            "the inputs must have one type, and the same sizes on every axis but ", axis);
    shape[axis] = CheckedAdd(shape[axis], part->shape[axis]);
    if (part->shape[axis] > 0) parts.push_back(builder.Settled(*part));
  }
  if (parts.empty()) return {call[0]};

  std::vector<ValueId> ids;
  if (axis == 1 && std::any_of(parts.begin(), parts.end(),
                               [&](const Value& part) { return builder.IsVolume(part); })) {
    for (const Value& part : parts) ids.push_back(builder.Volume(part));
    return {builder.WrapVolume(builder.graph().AddConcat(ids), rank)};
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
  return {{call[0].type, shape, builder.graph().AddConcat(ids), shape, order}};
}

}  // namespace

std::vector<Rule> MovementRules() {
  using enum AttributeRule::Kind;
  const AttributeRule axis = {"axis"};
  const AttributeRule axes = {"axes", kIntegers};
  // These two concern only 8-bit floating-point types.
  const AttributeRule saturate = {"saturate"};
  const AttributeRule round_mode = {"round_mode", kText};
  return {
      {"Cast", "T", Cast, {{.name = "to", .required = true}, saturate, round_mode}, CheckCast},
      {"CastLike", "TD", CastLike, {saturate, round_mode}},
      {"Concat", "T+", Concat, {{.name = "axis", .required = true}}},
      {"ConstantOfShape", "S", ConstantOfShape, {{"value", kTensor}}},
      {"Expand", "TS", Expand},
      {"Flatten", "T", Flatten, {axis}},
      {"Gather", "TT", Gather, {axis}},
      {"Identity", "T", Identity},
      // In the order of PadMode.
      {"Pad", "TSss", Pad, {{"mode", kText, {"constant", "edge", "reflect", "wrap"}}}},
      {"Reshape", "TS", ReshapeTo, {{"allowzero"}}},
      {"Shape", "D", ShapeOf, {{"start"}, {"end"}}},
      {"Slice", "TSSss", Slice},
      {.op = "Split",
       .inputs = "Ts",
       .lower = Split,
       .attributes = {axis, {"num_outputs"}, {"split", kIntegers}},
       .many_outputs = true},
      {"Squeeze", "Ts", Squeeze, {axes}},
      {"Tile", "TS", Tile},
      {"Transpose", "T", Transpose, {{"perm", kIntegers}}},
      {"Unsqueeze", "Ts", Unsqueeze, {axes}},
  };
}

}  // namespace cuboid::importer
