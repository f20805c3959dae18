#include "kernels/ops/index/addressed.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "kernels/ops/elementwise/scalar_math.h"
#include "kernels/ops/loops/tiles.h"

namespace cuboid {
namespace {

// Turns each entry of the indices into the offset of a slice, in elements.
class Addresses {
 public:
  Addresses(const op::Addressing& addressing, const Shape& tensor, const Shape& indices)
      : entries_(indices), strides_(DenseStrides(tensor, 1)) {
    if (addressing.element_axis) {
      first_axis_ = *addressing.element_axis;
      Require(indices.size() == tensor.size(), "the indices must have the input's rank");
      own_axes_ = std::ssize(tensor);
      lengths_ = {tensor.at(first_axis_)};
    } else {
      first_axis_ = own_axes_ = addressing.batch_axes;
      Require(own_axes_ >= 0 && own_axes_ < std::ssize(indices) &&
                  indices.back() <= std::ssize(tensor) - own_axes_,
              "indices of shape ", indices, " cannot address the shape ", tensor);
      entries_.pop_back();
      const auto slice = tensor.begin() + first_axis_ + indices.back();
      lengths_.assign(tensor.begin() + first_axis_, slice);
      slice_.assign(slice, tensor.end());
    }
    for (int64_t axis = 0; axis < own_axes_; ++axis) {
      Require(axis == first_axis_ || entries_[axis] == tensor[axis] ||
                  (addressing.element_axis && entries_[axis] < tensor[axis]),
              "indices of shape ", indices, " cannot address the shape ", tensor);
    }
  }

  int64_t count() const { return ElementCount(entries_); }
  int64_t slice_elements() const { return ElementCount(slice_); }
  Shape AddressedShape() const {
    Shape shape = entries_;
    shape.insert(shape.end(), slice_.begin(), slice_.end());
    return shape;
  }

  void RequireInRange(const int64_t* indices) const {
    for (int64_t entry = count(); entry > 0; --entry) {
      for (const int64_t length : lengths_) {
        const int64_t index = *indices++;
        Require(index >= -length && index < length, "the index ", index,
                " is outside an axis of length ", length);
      }
    }
  }

  int64_t Offset(const int64_t* indices, int64_t entry) const {
    int64_t offset = 0;
    for (int64_t k = 0; k < std::ssize(lengths_); ++k) {
      const int64_t index = indices[entry * std::ssize(lengths_) + k];
      offset += (index < 0 ? index + lengths_[k] : index) * strides_[first_axis_ + k];
    }
    for (int64_t axis = std::ssize(entries_); own_axes_ > 0 && axis-- > 0;
         entry /= entries_[axis]) {
      if (axis < own_axes_ && axis != first_axis_)
        offset += entry % entries_[axis] * strides_[axis];
    }
    return offset;
  }

 private:
  Shape entries_;
  Shape strides_;
  // The indices give the coordinates on the axes from `first_axis_`, which have these lengths. On
  // the others of the first `own_axes_`, an entry's own place does.
  int64_t first_axis_ = 0;
  Shape lengths_;
  int64_t own_axes_ = 0;
  Shape slice_;
};

class GatherAtKernel final : public Operator {
 public:
  GatherAtKernel(TensorSpec output, Addresses addresses)
      : Operator(std::move(output)), addresses_(std::move(addresses)) {}

  void Run(const RunArguments& arguments) const override {
    const auto* indices = arguments.inputs[1].at<const int64_t>(0);
    if (arguments.portion == 0) addresses_.RequireInRange(indices);
    const int64_t size = SizeOf(output().type);
    const int64_t slice = addresses_.slice_elements();
    ForEachTile(arguments, {0, 1}, {addresses_.count(), slice}, [&](const Tile& tile) {
      for (int64_t entry = tile.rows.begin; entry < tile.rows.end; ++entry) {
        const int64_t source = addresses_.Offset(indices, entry) + tile.columns.begin;
        std::memcpy(arguments.output.data + (entry * slice + tile.columns.begin) * size,
                    arguments.inputs[0].data + source * size, tile.columns.size() * size);
      }
    });
  }

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 20); }

 private:
  Addresses addresses_;
};

class ScatterAtKernel final : public Operator {
 public:
  using Update = op::ScatterAt::Update;

  ScatterAtKernel(TensorSpec output, Addresses addresses, Update update)
      : Operator(std::move(output)), addresses_(std::move(addresses)), update_(update) {}

  // On one thread, because two entries may address one place.
  void Run(const RunArguments& arguments) const override {
    const auto* indices = arguments.inputs[1].at<const int64_t>(0);
    if (arguments.portion == 0) {
      addresses_.RequireInRange(indices);
      std::memcpy(arguments.output.data, arguments.inputs[0].data, output().bytes());
    }
    const int64_t size = SizeOf(output().type);
    const int64_t slice = addresses_.slice_elements();
    const Range entries = EvenPart(addresses_.count(), arguments.portions, arguments.portion);
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      Apply(arguments.inputs[2].data + entry * slice * size, slice,
            arguments.output.data + addresses_.Offset(indices, entry) * size);
    }
  }

  int64_t Portions(Range /*planes*/) const override {
    return PortionsFor(static_cast<double>(addresses_.count()) *
                       static_cast<double>(addresses_.slice_elements() + 40));
  }

 private:
  void Apply(const std::byte* updates, int64_t count, std::byte* target) const {
    if (update_ == Update::kReplace) {
      std::memcpy(target, updates, count * SizeOf(output().type));
      return;
    }
    VisitComputeType(output().type, [&]<typename T>(std::type_identity<T>) {
      const auto join = update_ == Update::kAdd        ? scalar::Add<T>
                        : update_ == Update::kMultiply ? scalar::Mul<T>
                        : update_ == Update::kMax      ? scalar::Max<T>
                                                       : scalar::Min<T>;
      auto* to = reinterpret_cast<T*>(target);
      std::transform(to, to + count, reinterpret_cast<const T*>(updates), to, join);
    });
  }

  Addresses addresses_;
  Update update_;
};

Addresses AddressesOf(const op::Addressing& addressing, Specs inputs) {
  Require(inputs[1].type == DataType::kInt64, "the indices must be INT64");
  return {addressing, inputs[0].shape, inputs[1].shape};
}

}  // namespace

TensorSpec op::GatherAt::Output(Specs inputs) const {
  return {inputs[0].type, AddressesOf(addressing, inputs).AddressedShape()};
}

OperatorPtr op::GatherAt::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<GatherAtKernel>(Output(inputs), AddressesOf(addressing, inputs));
}

TensorSpec op::ScatterAt::Output(Specs inputs) const {
  const TensorSpec updates = GatherAt{addressing}.Output(inputs);
  Require(inputs[2] == updates, "the updates must be ", updates.type, updates.shape);
  Require(update == Update::kReplace || ComputeType(updates.type) == updates.type,
          "there is no arithmetic in ", updates.type);
  return inputs[0];
}

OperatorPtr op::ScatterAt::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<ScatterAtKernel>(Output(inputs), AddressesOf(addressing, inputs), update);
}

}  // namespace cuboid
