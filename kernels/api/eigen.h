// Plans and runs operators on Eigen::Tensor and Eigen::TensorMap, in place.
//
// A column-major tensor is the row-major one with its axes reversed: a volume is (channels, depth,
// height, width, batch) and a filter (filters, channels, depth, height, width). The functions here
// take per-axis options in the order of the tensor's own indices, and reverse them to match. A
// Format always names the order in memory, slowest axis first.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <type_traits>

#include "kernels/api/operations.h"

namespace cuboid::eigen {

// Expressions have no memory of their own: evaluate them first.
template <typename T>
concept DenseTensor = requires(const T& tensor) {
  T::NumIndices;
  T::Layout;
  { tensor.data() } -> std::convertible_to<const typename T::Scalar*>;
};

namespace detail {

template <typename T>
constexpr DataType TypeOf() {
  using enum DataType;
  if constexpr (std::is_same_v<T, bool>) {
    return kBool;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
    constexpr auto kByte = static_cast<int>(std::is_signed_v<T> ? kInt8 : kUint8);
    return static_cast<DataType>(kByte + std::countr_zero(sizeof(T)));
  } else if constexpr (std::is_same_v<T, Eigen::half>) {
    return kFp16;
  } else if constexpr (std::is_same_v<T, Eigen::bfloat16>) {
    return kBf16;
  } else {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>, "no such DataType");
    return sizeof(T) == 4 ? kFp32 : kFp64;
  }
}

template <typename T>
constexpr bool kReversed = static_cast<int>(T::Layout) == static_cast<int>(Eigen::ColMajor);

// From the order of T's indices to the order in memory, or back.
template <typename T, typename List>
List Ordered(List list) {
  if (kReversed<T>) std::reverse(list.begin(), list.end());
  return list;
}

template <typename T>
Shape OrderedPairs(Shape pairs) {
  for (size_t i = 0; kReversed<T> && i + 1 < pairs.size(); i += 2)
    std::swap(pairs[i], pairs[i + 1]);
  return Ordered<T>(pairs);
}

template <typename T>
Padding OrderedPadding(const Padding& padding) {
  return {padding.kind, Ordered<T>(padding.before), Ordered<T>(padding.after)};
}

template <typename Input, typename Filter>
Conv3dOptions OrderedConv(Conv3dOptions options) {
  static_assert(kReversed<Input> == kReversed<Filter>, "input and filter need the same order");
  options.strides = Ordered<Input>(options.strides);
  options.dilations = Ordered<Input>(options.dilations);
  options.padding = OrderedPadding<Input>(options.padding);
  options.output_padding = Ordered<Input>(options.output_padding);
  return options;
}

template <typename T>
Pool3dOptions OrderedPool(Pool3dOptions options) {
  options.window = Ordered<T>(options.window);
  if (options.strides) options.strides = Ordered<T>(*options.strides);
  options.padding = OrderedPadding<T>(options.padding);
  return options;
}

}  // namespace detail

// The tensor as Cuboid sees it, which is row-major.
template <DenseTensor T>
ConstTensorView View(const T& tensor) {
  Shape shape(T::NumIndices);
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = tensor.dimension(axis);
  return {{detail::TypeOf<std::remove_const_t<typename T::Scalar>>(), detail::Ordered<T>(shape)},
          reinterpret_cast<const std::byte*>(tensor.data())};
}

// What to give the constructor of an output of the type T.
template <DenseTensor T>
std::array<typename T::Index, T::NumIndices> OutputDimensions(const Operation& operation) {
  const Shape shape = detail::Ordered<T>(operation.output().shape);
  Require(std::ssize(shape) == T::NumIndices, "the output has the shape ", shape, ", not rank ",
          int{T::NumIndices});
  std::array<typename T::Index, T::NumIndices> dimensions{};
  for (size_t axis = 0; axis < shape.size(); ++axis) dimensions[axis] = shape[axis];
  return dimensions;
}

template <DenseTensor Input, DenseTensor Output>
void Run(const Operation& operation, const Input& input, Output& output) {
  static_assert(detail::kReversed<Input> == detail::kReversed<Output>,
                "input and output need the same order");
  operation.Run(View(input), {View(output).spec, reinterpret_cast<std::byte*>(output.data())});
}

// These read only the type and the dimensions of `input`. Give a bias as View(bias).

template <DenseTensor Input, DenseTensor Filter>
Operation PlanConv3d(const Input& input, const Filter& filter,
                     const std::optional<ConstTensorView>& bias = {},
                     const Conv3dOptions& options = {}, const Runtime& runtime = {}) {
  return cuboid::PlanConv3d(View(input).spec, View(filter), bias,
                            detail::OrderedConv<Input, Filter>(options), runtime);
}

template <DenseTensor Input, DenseTensor Filter>
Operation PlanConv3dTranspose(const Input& input, const Filter& filter,
                              const std::optional<ConstTensorView>& bias = {},
                              const Conv3dOptions& options = {}, const Runtime& runtime = {}) {
  return cuboid::PlanConv3dTranspose(View(input).spec, View(filter), bias,
                                     detail::OrderedConv<Input, Filter>(options), runtime);
}

template <DenseTensor T>
Operation PlanMaxPool3d(const T& input, const Pool3dOptions& options, const Runtime& runtime = {}) {
  return cuboid::PlanMaxPool3d(View(input).spec, detail::OrderedPool<T>(options), runtime);
}

template <DenseTensor T>
Operation PlanAvgPool3d(const T& input, const Pool3dOptions& options, const Runtime& runtime = {}) {
  return cuboid::PlanAvgPool3d(View(input).spec, detail::OrderedPool<T>(options), runtime);
}

// The same as input.shuffle(perm).
template <DenseTensor T>
Operation PlanTranspose(const T& input, Shape perm = {}, const Runtime& runtime = {}) {
  // Counting from the other end: the first axis becomes -1, and the last, -1, becomes 0.
  for (int64_t& axis : perm) axis = detail::kReversed<T> ? -1 - axis : axis;
  return cuboid::PlanTranspose(View(input).spec, detail::Ordered<T>(perm), runtime);
}

// In a column-major tensor the batch is the last index, and the blocked axes come just before it.
template <DenseTensor T>
Operation PlanSpaceToBatch(const T& input, const Shape& block_shape, const Shape& paddings = {},
                           PadValue pad_value = {}, const Runtime& runtime = {}) {
  return cuboid::PlanSpaceToBatch(View(input).spec, detail::Ordered<T>(block_shape),
                                  detail::OrderedPairs<T>(paddings), pad_value, runtime);
}

template <DenseTensor T>
Operation PlanBatchToSpace(const T& input, const Shape& block_shape, const Shape& crops = {},
                           const Runtime& runtime = {}) {
  return cuboid::PlanBatchToSpace(View(input).spec, detail::Ordered<T>(block_shape),
                                  detail::OrderedPairs<T>(crops), runtime);
}

template <DenseTensor T>
Operation PlanConvertLayout(const T& input, Format from, Format to, int64_t vector_width = 4,
                            const Runtime& runtime = {}) {
  return cuboid::PlanConvertLayout(View(input).spec, from, to, vector_width, runtime);
}

}  // namespace cuboid::eigen
