#include "server/models/onnx/builder.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/ops/elementwise/cast.h"
#include "kernels/ops/index/permute.h"
#include "kernels/ops/index/reshaped_steps.h"
#include "kernels/ops/loops/tiles.h"

namespace cuboid::importer {
namespace {

// Lists of sizes, axes or scales are short.
constexpr int64_t kMaxReadElements = int64_t{1} << 16;

AxisOrder LongAxes(const Shape& shape, AxisOrder order) {
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  return order;
}

// Axes of length 1 may go anywhere without moving an element.
bool SameSequence(const Shape& shape, const AxisOrder& a, const AxisOrder& b) {
  return LongAxes(shape, a) == LongAxes(shape, b);
}

// The order of the value's own axes in memory, if its reshape only split axes or merged neighbours
// there, as flattening a volume into tokens does.
std::optional<AxisOrder> OrderAsReshaped(const Value& value) {
  if (ElementCount(value.shape) == 0) return std::nullopt;
  const Shape stored_steps = DenseStrides(Permute(value.base, value.order));
  const std::optional<Shape> steps =
      ReshapedSteps(value.base, Permute(stored_steps, InverseOrder(value.order)), value.shape);
  if (!steps) return std::nullopt;
  AxisOrder order = IdentityOrder(value.shape.size());
  const AxisOrder places = LongAxes(value.shape, order);
  AxisOrder sorted = places;
  std::ranges::sort(sorted, std::greater(), [&](int axis) { return (*steps)[axis]; });
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

// From what broadcasts to [N, D, H, W], to what broadcasts to [N, 1, D, H, W].
Value WithChannelAxis(const Value& value) {
  Shape shape = Align(value, 4).shape;
  shape.insert(shape.begin() + 1, 1);
  return Reshape(value, shape);
}

}  // namespace

void RequireRank(const Shape& shape) {
  Require(shape.size() <= kMaxRank, "a rank of ", shape.size(), " is above the limit of ",
          kMaxRank);
}

AxisOrder ChannelsLast(int rank) {
  AxisOrder order = IdentityOrder(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Shape VolumeShape(const Shape& shape) { return Permute(FilterShape(shape), ChannelsLast(5)); }

AxisOrder VolumeAxes(int rank) {
  return rank == 5 ? AxisOrder{0, 1, 2} : rank == 4 ? AxisOrder{0, 2} : AxisOrder{2};
}

Shape FilterShape(Shape shape) {
  if (HasSpatialAxes(static_cast<int>(shape.size()))) {
    shape.insert(shape.end() - 1, 5 - shape.size(), 1);
  }
  return shape;
}

Value Reshape(const Value& value, const Shape& shape) {
  RequireRank(shape);
  Require(ElementCount(shape) == ElementCount(value.shape), "the shape ", value.shape,
          " cannot become ", shape);
  Value result = value;
  result.shape = shape;
  const AxisOrder before = LongAxes(value.base, IdentityOrder(value.base.size()));
  const AxisOrder after = LongAxes(shape, IdentityOrder(shape.size()));
  if (shape == value.base || Permute(value.base, before) != Permute(shape, after)) return result;

  // Only axes of length 1 come or go, so the others keep their order in memory.
  result.base = shape;
  result.order = IdentityOrder(shape.size());
  const AxisOrder stored = LongAxes(value.base, value.order);
  for (size_t i = 0; i < stored.size(); ++i) {
    result.order[after[i]] =
        after[std::find(before.begin(), before.end(), stored[i]) - before.begin()];
  }
  return result;
}

Value Align(const Value& value, int rank) {
  Shape shape = value.shape;
  shape.insert(shape.begin(), std::max(rank - value.rank(), 0), 1);
  return Reshape(value, shape);
}

Value Builder::Constant(const ConstantPtr& tensor, const Shape& shape) {
  return {tensor->spec().type, shape, graph_.AddConstant(tensor), shape,
          IdentityOrder(shape.size())};
}

Value Builder::Integers(const Shape& values) {
  const auto tensor = std::make_shared<Tensor>(TensorSpec{DataType::kInt64, {std::ssize(values)}});
  std::copy(values.begin(), values.end(), tensor->values<int64_t>().begin());
  return Constant(tensor, tensor->spec().shape);
}

Value Builder::Scalar(DataType type, double number) {
  const auto tensor = std::make_shared<Tensor>(TensorSpec{DataType::kFp64, {}});
  tensor->values<double>()[0] = number;
  return Cast(Constant(tensor, {}), type);
}

ConstantPtr Builder::Read(const Value& value, DataType type) {
  Require(ElementCount(value.shape) <= kMaxReadElements, "a tensor of shape ", value.shape,
          " is too large to decide a shape");
  Require(IsConstant(value), "a shape depends on values that are not known in advance");
  return graph_.constant(Plain(Cast(value, type)));
}

Value Builder::Wrap(ValueId id, const AxisOrder& order) const {
  const TensorSpec spec = graph_.spec(id);
  const Shape shape = Permute(spec.shape, InverseOrder(order));
  return {spec.type, shape, id, shape, order};
}

Value Builder::WrapVolume(ValueId id, int rank) const {
  const Value volume = Wrap(id, ChannelsLast(5));
  Shape shape = volume.shape;
  shape.erase(shape.end() - 1 - (5 - rank), shape.end() - 1);
  return {volume.type, shape, id, shape, ChannelsLast(rank)};
}

ValueId Builder::Reorder(ValueId id, const Shape& shape, const AxisOrder& from,
                         const AxisOrder& to) {
  if (SameSequence(shape, from, to)) return id;
  const Shape stored = Permute(shape, from);
  const AxisOrder places = InverseOrder(from);
  AxisOrder permutation = to;
  for (int& axis : permutation) axis = places[axis];
  const auto [entry, is_new] = permuted_.try_emplace({id, stored, permutation});
  if (is_new) {
    const ValueId input = graph_.AddReshape(id, stored);
    entry->second = graph_.Add(op::Transpose{permutation}, {input});
  }
  return entry->second;
}

Value Builder::Settled(const Value& value) {
  Value result = value;
  if (value.shape != value.base) {
    const std::optional<AxisOrder> order = OrderAsReshaped(value);
    if (!order) {
      result.id = Reorder(value.id, value.base, value.order, IdentityOrder(value.base.size()));
    }
    result.base = value.shape;
    result.order = order.value_or(IdentityOrder(value.shape.size()));
  }
  if (value.rank() == 5 && SameSequence(result.shape, result.order, ChannelsLast(5))) {
    result.order = ChannelsLast(5);
  }
  return result;
}

ValueId Builder::Sequenced(const Value& value, const AxisOrder& order) {
  const Value settled = Settled(value);
  return Reorder(settled.id, settled.shape, settled.order, order);
}

ValueId Builder::Arranged(const Value& value, const AxisOrder& order) {
  return graph_.AddReshape(Sequenced(value, order), Permute(value.shape, order));
}

ValueId Builder::Volume(const Value& value) {
  Require(HasSpatialAxes(value.rank()),
          "the input must have a batch axis, a channel axis and 1 to 3 spatial axes");
  return graph_.AddReshape(Sequenced(value, ChannelsLast(value.rank())), VolumeShape(value.shape));
}

bool Builder::IsVolume(const Value& value) const {
  return HasSpatialAxes(value.rank()) && value.order == ChannelsLast(value.rank()) &&
         (value.rank() == 5 || graph_.spec(value.id).rank() == 5);
}

Value Builder::Transpose(const Value& value, const AxisOrder& permutation) {
  Value result = Settled(value);
  result.shape = result.base = Permute(value.shape, permutation);
  const AxisOrder places = InverseOrder(permutation);
  for (int& axis : result.order) axis = places[axis];
  return result;
}

Value Builder::Cast(const Value& value, DataType type) {
  Value result = value;
  // Weights may be held in a wider type than their own.
  const TensorSpec held = graph_.spec(value.id);
  if (held.type != type) result.id = graph_.Add(op::Cast{type}, {value.id});
  result.type = type;
  return result;
}

Value Builder::Remap(const Value& value, const std::vector<AxisMap>& maps,
                     std::span<const std::byte> fill) {
  if (std::none_of(maps.begin(), maps.end(), [](const AxisMap& map) { return !!map.source; })) {
    return value;
  }
  const Value settled = Settled(value);
  std::vector<AxisMap> stored;
  for (const int axis : settled.order) stored.push_back(maps[axis]);
  const bool is_image = IsImage(settled);
  if (is_image) stored.insert(stored.begin() + kImageGap, AxisMap{1});
  const ValueId id = graph_.Add(op::Remap{std::move(stored), {fill.begin(), fill.end()}},
                                {is_image ? Volume(settled) : Arranged(settled, settled.order)});
  return is_image ? WrapVolume(id, value.rank()) : Wrap(id, settled.order);
}

Value Builder::Expand(const Value& value, const Shape& shape) {
  const Shape result = BroadcastShape(value.shape, shape);
  ElementCount(result);  // Refuses negative sizes.
  const Value aligned = Align(value, static_cast<int>(result.size()));
  std::vector<AxisMap> maps;
  for (int axis = 0; axis < aligned.rank(); ++axis) {
    const int64_t step = aligned.shape[axis] == result[axis] ? 1 : 0;
    maps.push_back(SliceMap(aligned.shape[axis], 0, step, result[axis]));
  }
  return Remap(aligned, maps);
}

AxisOrder Builder::LeadingOrder(const std::vector<Value>& operands, int rank) {
  const auto weight = [&](const Value& value) {
    return std::tuple(!IsConstant(value), ElementCount(value.shape), value.shape == value.base);
  };
  const Value& leader =
      *std::max_element(operands.begin(), operands.end(),
                        [&](const Value& a, const Value& b) { return weight(a) < weight(b); });
  return Settled(Align(leader, rank)).order;
}

Value Builder::Apply(Function function, const std::vector<Value>& operands) {
  const DataType type = operands[0].type;
  Shape shape;
  for (const Value& operand : operands) {
    Require(operand.type == type, "the types ", type, " and ", operand.type, " differ");
    shape = BroadcastShape(shape, operand.shape);
  }
  // Only rank 5 has planes, so a volume that lost its channel axis gets it back, and still streams.
  const auto lost_its_channel = [&](const Value& operand) {
    return graph_.spec(operand.id).shape == Shape{shape[0], shape[1], shape[2], shape[3], 1};
  };
  const bool lift = shape.size() == 4 && shape[1] > 1 &&
                    std::any_of(operands.begin(), operands.end(), lost_its_channel);
  std::vector<Value> lifted = operands;
  if (lift) std::transform(lifted.begin(), lifted.end(), lifted.begin(), WithChannelAxis);
  const int rank = lift ? 5 : static_cast<int>(shape.size());
  const AxisOrder order = LeadingOrder(lifted, rank);
  const bool is_image = rank == 4 && order == ChannelsLast(4) &&
                        std::ranges::any_of(lifted, [&](const Value& x) { return IsImage(x); });
  const auto wrap = [&](ValueId id) { return is_image ? WrapVolume(id, rank) : Wrap(id, order); };
  std::vector<ValueId> ids;
  for (const Value& operand : lifted) {
    const Value aligned = Align(operand, rank);
    const Value arranged = wrap(is_image ? Volume(aligned) : Arranged(aligned, order));
    ids.push_back(Cast(arranged, ComputeType(type)).id);
  }
  return Reshape(Cast(wrap(graph_.Add(op::Elementwise{function}, ids)), type), shape);
}

}  // namespace cuboid::importer
