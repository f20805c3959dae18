#include "kernels/ops/index/gather.h"

#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "kernels/ops/loops/tiles.h"

namespace cuboid {
namespace {

class GatherKernel final : public Operator {
 public:
  GatherKernel(TensorSpec output, const Shape& input, int axis, int64_t count)
      : Operator(std::move(output)),
        outer_(ElementCount(std::span(input).first(axis))),
        length_(input[axis]),
        inner_(ElementCount(std::span(input).subspan(axis + 1))),
        count_(count) {}

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 8); }

  void Run(const RunArguments& arguments) const override {
    const std::span indices(arguments.inputs[1].at<const int64_t>(0), count_);
    for (const int64_t index : indices.first(arguments.portion == 0 ? count_ : 0)) {
      Require(index >= -length_ && index < length_, "the Gather index ", index,
              " is outside an axis of length ", length_);
    }
    const int64_t size = SizeOf(output().type);
    ForEachTile(arguments, {0, 1}, {outer_ * count_, inner_}, [&](const Tile& tile) {
      for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
        const int64_t index = indices[row % count_];
        const int64_t source = row / count_ * length_ + (index < 0 ? index + length_ : index);
        std::memcpy(arguments.output.data + (row * inner_ + tile.columns.begin) * size,
                    arguments.inputs[0].data + (source * inner_ + tile.columns.begin) * size,
                    tile.columns.size() * size);
      }
    });
  }

 private:
  int64_t outer_;
  int64_t length_;
  int64_t inner_;
  int64_t count_;
};

}  // namespace

TensorSpec op::Gather::Output(Specs inputs) const {
  TensorSpec output = inputs[0];
  Require(axis >= 0 && axis < output.rank(), "the shape ", output.shape, " has no axis ", axis);
  const Shape& indices = inputs[1].shape;
  output.shape.insert(output.shape.erase(output.shape.begin() + axis), indices.begin(),
                      indices.end());
  return output;
}

OperatorPtr op::Gather::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<GatherKernel>(Output(inputs), inputs[0].shape, axis,
                                        inputs[1].elements());
}

}  // namespace cuboid
