#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/base/visit_type.h"
#include "kernels/ops/rearrange/rearrangement.h"

namespace cuboid {
namespace {

template <typename T>
std::optional<T> Convert(const Scalar& value) {
  // Holds every 64-bit integer exactly.
  const auto number = std::visit([](auto held) { return static_cast<long double>(held); }, value);
  if constexpr (std::is_integral_v<T>) {
    if (std::trunc(number) != number || number < std::numeric_limits<T>::min() ||
        number > std::numeric_limits<T>::max()) {
      return std::nullopt;
    }
    return static_cast<T>(number);
  } else {
    const auto rounded = static_cast<T>(static_cast<double>(number));
    if (std::isfinite(number) && !std::isfinite(static_cast<double>(rounded))) return std::nullopt;
    return rounded;
  }
}

std::vector<std::byte> PadElement(DataType type, const Scalar& value) {
  return VisitType(type, [&]<typename T>(std::type_identity<T>) {
    const std::optional<T> element = Convert<T>(value);
    if (!element) {
      Fail(StatusCode::kInvalidArgument, "pad_value ",
           std::visit([](auto held) { return StrCat(held); }, value), " does not fit ", type);
    }
    std::vector<std::byte> bytes(sizeof(T));
    std::memcpy(bytes.data(), &*element, sizeof(T));
    return bytes;
  });
}

// Returns the number of elements in a block.
int64_t CheckBlocks(const Shape& input, const Shape& block_shape) {
  Require(!block_shape.empty() && block_shape.size() < input.size(), "block_shape ", block_shape,
          " needs at least one entry, and the input ", input,
          " needs a batch axis and then an axis for each entry");
  int64_t phases = 1;
  for (const int64_t block : block_shape) {
    Require(block > 0 && block <= kMaxSize / phases, "block_shape ", block_shape,
            " must hold positive sizes whose product is at most 2^56");
    phases *= block;
  }
  return phases;
}

Shape CheckMargins(const Shape& margins, const Shape& block_shape, std::string_view name) {
  Shape pairs = margins;
  if (pairs.empty()) pairs.resize(2 * block_shape.size());
  Require(pairs.size() == 2 * block_shape.size() &&
              std::all_of(pairs.begin(), pairs.end(),
                          [](int64_t margin) { return margin >= 0 && margin <= kMaxSize; }),
          name, " ", margins,
          " must hold a before and an after, from 0 to 2^56, for each entry of ", "block_shape ",
          block_shape);
  return pairs;
}

// From the tensor `space` to the tensor `batch`.
std::vector<Dimension> BlockDimensions(const Shape& space, const Shape& batch,
                                       const Shape& block_shape, const Shape& margins) {
  std::vector<Dimension> dimensions;
  for (int axis = 0; axis < std::ssize(space); ++axis) {
    const Placement plain = {.major = {axis, space[axis]}};
    dimensions.push_back({space[axis], plain, plain});
  }
  int64_t weight = space[0];
  for (auto axis = static_cast<int>(block_shape.size()); axis > 0; --axis) {
    const int64_t block = block_shape[axis - 1];
    dimensions[axis].to = {.major = {axis, batch[axis]},
                           .minor = {0, block, weight},
                           .shift = margins[2 * static_cast<size_t>(axis - 1)]};
    weight *= block;
  }
  return dimensions;
}

}  // namespace

Rearrangement SpaceToBatch(const TensorSpec& input, const Shape& block_shape, const Shape& paddings,
                           Scalar pad_value) {
  const int64_t phases = CheckBlocks(input.shape, block_shape);
  const Shape margins = CheckMargins(paddings, block_shape, "paddings");
  Shape shape = input.shape;
  shape[0] = CheckedMul(shape[0], phases);
  for (size_t i = 0; i < block_shape.size(); ++i) {
    const int64_t padded = CheckedAdd(shape[i + 1], margins[2 * i] + margins[2 * i + 1]);
    Require(padded % block_shape[i] == 0, "block_shape ", block_shape, " does not divide axis ",
            i + 1, " of the input ", input.shape, ", whose size with paddings is ", padded);
    shape[i + 1] = padded / block_shape[i];
  }
  return {.input = input,
          .output = {input.type, shape},
          .dimensions = BlockDimensions(input.shape, shape, block_shape, margins),
          .padding = PadElement(input.type, pad_value)};
}

Rearrangement BatchToSpace(const TensorSpec& input, const Shape& block_shape, const Shape& crops) {
  const int64_t phases = CheckBlocks(input.shape, block_shape);
  const Shape margins = CheckMargins(crops, block_shape, "crops");
  Shape shape = input.shape;
  Require(shape[0] % phases == 0, "the product of block_shape ", block_shape,
          " does not divide the batch size ", shape[0]);
  shape[0] /= phases;
  for (size_t i = 0; i < block_shape.size(); ++i) {
    const int64_t uncropped = CheckedMul(shape[i + 1], block_shape[i]);
    shape[i + 1] = uncropped - margins[2 * i] - margins[2 * i + 1];
    Require(shape[i + 1] >= 0, "crops ", crops, " take more than the ", uncropped,
            " elements of axis ", i + 1);
  }
  std::vector<Dimension> dimensions = BlockDimensions(shape, input.shape, block_shape, margins);
  for (Dimension& dimension : dimensions) std::swap(dimension.from, dimension.to);
  return {.input = input, .output = {input.type, shape}, .dimensions = std::move(dimensions)};
}

}  // namespace cuboid
