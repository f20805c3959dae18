#include "kernels/ops/strided_copy/strided_copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/base/text.h"
#include "tests/reference/rearrange.h"
#include "tests/support/tensors.h"

namespace cuboid::testing {
namespace {

// Checks every byte of the target, the gaps too, in buffers that have no byte to spare.
void ExpectCopy(Random& random, StridedCopy copy) {
  const int64_t size = copy.element_size;
  int64_t origin = 0;
  int64_t source_elements = 1;
  int64_t target_elements = 1;
  for (size_t axis = 0; axis < copy.shape.size(); ++axis) {
    const int64_t reach = (copy.shape[axis] - 1) * copy.source_strides[axis];
    origin -= std::min<int64_t>(reach, 0);
    source_elements += std::abs(reach);
    target_elements += (copy.shape[axis] - 1) * copy.target_strides[axis];
  }
  const int64_t lead = Between(random, 0, 1) * Between(random, 0, 63);
  const Tensor source = RandomTensor(random, {DataType::kUint8, {source_elements * size}});
  const std::byte* first = source.data() + origin * size;
  Tensor expected({DataType::kUint8, {lead + target_elements * size}});
  std::memset(expected.data(), 0xa5, expected.spec().bytes());
  reference::CopyElements(size, copy.shape, first, copy.source_strides, expected.data() + lead,
                          copy.target_strides);

  for (const Isa isa : SupportedIsas()) {
    for (const auto& [cold, few_buffers] : {std::pair(false, false), {true, false}, {true, true}}) {
      Machine machine = Machine::Host(isa);
      machine.has_few_line_buffers = few_buffers;
      copy.target_is_cold = cold;
      Tensor actual(expected.spec());
      std::memset(actual.data(), 0xa5, actual.spec().bytes());
      Copy(machine, {cold ? 1 : 2}, copy, first, actual.data() + lead);
      ASSERT_TRUE(SameBits(actual, expected))
          << StrCat(Name(isa), cold ? " cold " : " ", few_buffers ? "few buffers " : "", size,
                    " bytes, shape ", copy.shape, " from ", copy.source_strides, " to ",
                    copy.target_strides, " at ", lead);
    }
  }
}

StridedCopy Transposing(int64_t size, const Shape& shape, const AxisOrder& order) {
  const Shape permuted = Permute(shape, order);
  return {size, permuted, Permute(DenseStrides(shape), order), DenseStrides(permuted)};
}

TEST(StridedCopy, JoinsAndPartsEveryChannelCount) {
  Random random(1);
  for (const int64_t size : {1, 2, 3, 4, 8}) {
    for (int64_t channels = 2; channels <= 18; ++channels) {
      const int64_t length = Between(random, 600, 2200);
      ExpectCopy(random, Transposing(size, {length, channels}, {1, 0}));
      ExpectCopy(random, Transposing(size, {channels, length}, {1, 0}));
    }
  }
}

TEST(StridedCopy, TransposesMatricesOfManyTiles) {
  Random random(2);
  for (const int64_t size : {1, 2, 4, 8, 12, 40, 84}) {
    const int64_t side = size > 8 ? 60 : 300;
    ExpectCopy(random, Transposing(size, {side + 1, side + 33}, {1, 0}));
    ExpectCopy(random, Transposing(size, {side / 2, 2, side}, {2, 1, 0}));
  }
  // The largest tall tiles.
  ExpectCopy(random, Transposing(1, {96, 1023}, {1, 0}));
  ExpectCopy(random, Transposing(1, {201, 1023}, {1, 0}));
  // The largest tiles of pixels.
  ExpectCopy(random, Transposing(1, {511, 345, 3}, {1, 0, 2}));
  ExpectCopy(random, Transposing(7, {511, 150}, {1, 0}));
}

TEST(StridedCopy, CopiesUnitsOfEveryLength) {
  Random random(3);
  for (int64_t unit = 1; unit < 80000; unit += 1 + unit / 6) {
    ExpectCopy(random, Transposing(1, {3, std::max<int64_t>(2, 3000 / unit), unit}, {1, 0, 2}));
  }
  ExpectCopy(random, {1, {700001}, {1}, {1}});
}

TEST(StridedCopy, FollowsRandomStridesGapsReversalsAndRepeats) {
  Random random(4);
  for (int trial = 0; trial < 500 && !HasFatalFailure(); ++trial) {
    const auto rank = static_cast<size_t>(Between(random, 0, 6));
    Shape shape;
    for (int64_t room = 20000; shape.size() < rank; room /= shape.back()) {
      shape.push_back(Between(
          random, 1,
          Between(random, 0, 2) > 0 ? std::min<int64_t>(room, 5) : std::min<int64_t>(room, 400)));
    }
    const auto random_strides = [&](bool is_source) {
      AxisOrder order = IdentityOrder(rank);
      if (Between(random, 0, 3) > 0) std::shuffle(order.begin(), order.end(), random);
      Shape strides(rank);
      int64_t stride = Between(random, 0, 5) == 0 ? Between(random, 2, 4) : 1;
      for (const int axis : order) {
        const int64_t kind = is_source ? Between(random, 0, 9) : 2;
        strides[axis] = stride * std::min<int64_t>(kind - 1, 1);
        stride = stride * shape[axis] + (Between(random, 0, 4) == 0 ? 1 : 0);
      }
      return strides;
    };
    ExpectCopy(random, {int64_t{1} << Between(random, 0, 3), shape, random_strides(true),
                        random_strides(false)});
  }
}

}  // namespace
}  // namespace cuboid::testing
