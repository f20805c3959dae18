// The only file that includes Eigen's Tensor module, which is slow to compile.

#include "kernels/api/eigen.h"

#include <gtest/gtest.h>

#include <numeric>
#include <unsupported/Eigen/CXX11/Tensor>

#include "tests/support/tensors.h"

namespace cuboid::testing {
namespace {

using Columns = Eigen::Tensor<float, 5, Eigen::ColMajor>;
using Rows = Eigen::Tensor<float, 5, Eigen::RowMajor>;
using Index = Eigen::Index;

template <typename T>
void Fill(Random& random, T& tensor) {
  for (Index i = 0; i < tensor.size(); ++i) tensor.data()[i] = Between(random, -100, 100);
}

template <typename T>
std::vector<double> Values(const T& tensor) {
  return {tensor.data(), tensor.data() + tensor.size()};
}

template <typename T>
T Apply(const Operation& operation, const T& input) {
  T output(eigen::OutputDimensions<T>(operation));
  eigen::Run(operation, input, output);
  return output;
}

void ExpectClose(const Columns& actual, const Columns& expected) {
  const TensorSpec spec = eigen::View(actual).spec;
  ASSERT_EQ(spec, eigen::View(expected).spec);
  EXPECT_LE(RelativeError(FromDoubles(spec, Values(actual)), Values(expected)), 2e-5);
}

// A copy in which axis i is `axes[i]` of the original.
template <typename To, typename From>
To Relaid(const From& from, const std::array<int, 5>& axes) {
  std::array<Index, 5> at{};
  for (int i = 0; i < 5; ++i) at[i] = from.dimension(axes[i]);
  To to(at);
  for (Index flat = 0; flat < from.size(); ++flat) {
    std::array<Index, 5> source{};
    Index rest = flat;
    for (int i = 0; i < 5; rest /= from.dimension(i++)) source[i] = rest % from.dimension(i);
    for (int i = 0; i < 5; ++i) at[i] = source[axes[i]];
    to(at) = from(source);
  }
  return to;
}

// Eigen's own SAME differs from TensorFlow's where a stride exceeds the kernel, so this pads first.
Columns PatchAndContract(const Columns& input, const Columns& filter, const Axes3& strides,
                         const Padding& padding) {
  std::array<std::pair<Index, Index>, 5> margins{};
  std::array<Index, 5> shape = {filter.dimension(0), 0, 0, 0, input.dimension(4)};
  for (int i = 1; i <= 3; ++i) {
    margins[i] = {padding.before[i - 1], padding.after[i - 1]};
    const Index padded = input.dimension(i) + margins[i].first + margins[i].second;
    shape[i] = (padded - filter.dimension(i + 1)) / strides[i - 1] + 1;
  }
  const Columns padded = input.pad(margins);
  const Eigen::Tensor<float, 6> patches =
      padded.extract_volume_patches(filter.dimension(2), filter.dimension(3), filter.dimension(4),
                                    strides[0], strides[1], strides[2], Eigen::PADDING_VALID);
  using Matrix = Eigen::TensorMap<const Eigen::Tensor<float, 2>>;
  const Index depth = filter.size() / shape[0];
  const Eigen::Tensor<float, 2> product =
      Matrix(filter.data(), shape[0], depth)
          .contract(Matrix(patches.data(), depth, patches.size() / depth),
                    std::array{Eigen::IndexPair<Index>(1, 0)});
  Columns output(shape);
  std::copy_n(product.data(), product.size(), output.data());
  return output;
}

TEST(Eigen, ConvolutionInEitherOrderMatchesPatchAndContract) {
  Random random(1);
  for (int trial = 0; trial < 12; ++trial) {
    const auto between = [&](int64_t low, int64_t high) { return Between(random, low, high); };
    const bool winograd = trial % 3 == 0;
    const auto tap = [&] { return winograd ? 3 : between(1, 3); };
    const Index channels = winograd ? 16 : between(1, 5);
    Columns input(channels, between(4, 7), between(4, 7), between(4, 7), between(1, 2));
    Columns filter(winograd ? 16 : between(1, 5), channels, tap(), tap(), tap());
    Fill(random, input);
    Fill(random, filter);
    Conv3dOptions options = {.padding = {.before = {0, 1, 2}, .after = {between(0, 2), 0, 1}}};
    if (!winograd) options.strides = {3, 1, 2};
    const Columns expected = PatchAndContract(input, filter, options.strides, options.padding);

    ExpectClose(Apply(eigen::PlanConv3d(input, filter, {}, options), input), expected);

    const auto rows = Relaid<Rows>(input, {4, 1, 2, 3, 0});
    const Operation by_rows =
        eigen::PlanConv3d(rows, Relaid<Rows>(filter, {2, 3, 4, 1, 0}), {}, options);
    ExpectClose(Relaid<Columns>(Apply(by_rows, rows), {4, 1, 2, 3, 0}), expected);
  }
}

TEST(Eigen, ColumnMajorOptionsFollowTheTensorsOwnIndices) {
  Random random(2);
  Columns input(2, 5, 6, 7, 2);
  Columns filter(3, 2, 2, 3, 1);
  Eigen::Tensor<float, 1> bias(3);
  Fill(random, input);
  Fill(random, filter);
  Fill(random, bias);
  const auto rows = Relaid<Rows>(input, {4, 1, 2, 3, 0});
  const auto expect_same = [&](const Operation& by_columns, const Operation& by_rows) {
    ExpectClose(Apply(by_columns, input), Relaid<Columns>(Apply(by_rows, rows), {4, 1, 2, 3, 0}));
  };

  const Padding padding = {.before = {1, 0, 0}, .after = {0, 1, 0}};
  const Conv3dOptions conv = {{3, 2, 1},     {1, 2, 1}, padding, 1,     {},
                              Format::kHwio, true,      {},      {2, 1}};
  expect_same(eigen::PlanConv3dTranspose(input, filter, eigen::View(bias), conv),
              eigen::PlanConv3dTranspose(rows, Relaid<Rows>(filter, {2, 3, 4, 1, 0}),
                                         eigen::View(bias), conv));
  const Pool3dOptions pool = {{2, 3, 4}, Axes3{1, 2, 3}, padding};
  expect_same(eigen::PlanMaxPool3d(input, pool), eigen::PlanMaxPool3d(rows, pool));
  expect_same(eigen::PlanAvgPool3d(input, pool), eigen::PlanAvgPool3d(rows, pool));

  const Shape pads = {1, 0, 0, 0, 2, 5};
  const Columns blocks = Apply(eigen::PlanSpaceToBatch(input, {2, 3, 7}, pads, -1.0), input);
  EXPECT_EQ(eigen::View(blocks).spec.shape, (Shape{84, 2, 2, 3, 2}));
  EXPECT_EQ(blocks(1, 0, 0, 0, 0), -1);
  // The phases are 1, 0 and 2, and the first varies fastest.
  EXPECT_EQ(blocks(1, 0, 0, 0, 2 * (1 + 6 * 2)), input(1, 0, 0, 0, 0));
  ExpectClose(Apply(eigen::PlanBatchToSpace(blocks, {2, 3, 7}, pads), blocks), input);
  ExpectClose(Apply(eigen::PlanConvertLayout(input, Format::kNhwc, Format::kNchw), input),
              Relaid<Columns>(input, {1, 2, 3, 0, 4}));
}

TEST(Eigen, TransposesMapsInPlaceAsShuffleDoes) {
  std::array<int16_t, 24> from{};
  std::array<int16_t, 24> to{};
  std::iota(from.begin(), from.end(), -5);
  const Eigen::TensorMap<const Eigen::Tensor<int16_t, 3>> input(from.data(), 2, 3, 4);
  Eigen::TensorMap<Eigen::Tensor<int16_t, 3>> output(to.data(), 3, 4, 2);
  EXPECT_EQ(eigen::View(input).spec, (TensorSpec{DataType::kInt16, {4, 3, 2}}));
  EXPECT_EQ(static_cast<const void*>(eigen::View(input).data), from.data());

  eigen::Run(eigen::PlanTranspose(input, {1, -1, 0}), input, output);
  const Eigen::Tensor<int16_t, 3> expected = input.shuffle(std::array{1, 2, 0});
  EXPECT_EQ(Values(output), Values(expected));
  EXPECT_THROW(eigen::Run(eigen::PlanTranspose(input), input, output), Error);
}

static_assert(eigen::detail::TypeOf<uint64_t>() == DataType::kUint64);
static_assert(eigen::detail::TypeOf<int8_t>() == DataType::kInt8);
static_assert(eigen::detail::TypeOf<Eigen::bfloat16>() == DataType::kBf16);

}  // namespace
}  // namespace cuboid::testing
