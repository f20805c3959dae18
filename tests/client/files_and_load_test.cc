// The parts of the command line that need no server. tests/e2e checks the formats against NumPy
// and nibabel.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <random>
#include <thread>

#include "client/formats/nifti.h"
#include "client/formats/npy.h"
#include "client/formats/preview.h"
#include "client/load/report.h"

namespace cuboid::client {
namespace {

template <typename To, typename From>
To Converted(From value, DataType from, DataType to) {
  To result{};
  Convert(reinterpret_cast<const std::byte*>(&value), from, reinterpret_cast<std::byte*>(&result),
          to, 1);
  return result;
}

TEST(Convert, IntegersAreExactOrRefused) {
  using enum DataType;
  EXPECT_EQ(Converted<int64_t>(uint64_t{INT64_MAX}, kUint64, kInt64), INT64_MAX);
  EXPECT_EQ(Converted<int8_t>(-128.0F, kFp32, kInt8), -128);
  EXPECT_THROW(Converted<int64_t>(uint64_t{1} << 63, kUint64, kInt64), Error);
  EXPECT_THROW(Converted<int64_t>(0x1p63F, kFp32, kInt64), Error);
  EXPECT_THROW(Converted<uint8_t>(256, kInt32, kUint8), Error);
  EXPECT_THROW(Converted<uint8_t>(0.5F, kFp32, kUint8), Error);
  EXPECT_THROW(Converted<uint8_t>(NAN, kFp32, kUint8), Error);
}

TEST(Array, ReadsAnyBoxOfAnyViewLikeAPlainLoop) {
  std::mt19937 random(2);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (int round = 0; round < 200; ++round) {
    Shape shape(below(5));
    for (int64_t& size : shape) size = 1 + below(shape.size() > 2 ? 6 : 80);
    Array stored = Array::Dense({DataType::kUint16, shape}, below(2) == 0);
    stored.storage = std::make_shared<Storage>(stored.bytes());
    auto* elements = reinterpret_cast<uint16_t*>(stored.storage->bytes().data());
    std::iota(elements, elements + ElementCount(shape), 0);
    AxisOrder order = IdentityOrder(shape.size());
    std::shuffle(order.begin(), order.end(), random);
    const Array view = stored.Rearranged(order);
    Box box = WholeBox(view.shape);
    for (int axis = 0; axis < view.rank(); ++axis) {
      box.offset[axis] = below(2) * below(view.shape[axis]);
      box.shape[axis] -= box.offset[axis];
    }

    std::vector<float> values(ElementCount(box.shape));
    view.Read(box, DataType::kFp32, reinterpret_cast<std::byte*>(values.data()));
    for (int64_t index = 0; index < std::ssize(values); ++index) {
      int64_t position = 0;
      int64_t rest = index;
      for (int axis = view.rank(); axis-- > 0; rest /= box.shape[axis]) {
        position += (box.offset[axis] + rest % box.shape[axis]) * view.strides[axis] / 2;
      }
      ASSERT_EQ(values[index], static_cast<float>(position)) << "round " << round;
    }
  }
}

// The file is sparse, so this takes no disk.
TEST(Npy, ReachesElementsBeyondFourGibibytes) {
  const std::string path = StrCat(::testing::TempDir(), "cuboid-", std::random_device()(), ".npy");
  const std::string header = "{'descr':'|u1','fortran_order':False,'shape':(5,1073741824)}";
  {
    PendingFile file(path);
    file.Append(StrCat("\x93NUMPY\1", '\0', static_cast<char>(header.size()), '\0', header));
    file.Commit();
  }
  std::filesystem::resize_file(path, 10 + header.size() + (int64_t{5} << 30) - 1);
  EXPECT_THROW(ParseNpy(MapForReading(path), path), Error);
  std::FILE* file = std::fopen(path.c_str(), "ab");
  std::fputc(42, file);
  std::fclose(file);
  auto last = std::byte{0};
  ParseNpy(MapForReading(path), path).Read({{4, (1 << 30) - 1}, {1, 1}}, DataType::kUint8, &last);
  std::filesystem::remove(path);
  EXPECT_EQ(last, std::byte{42});
}

TEST(Nifti, EveryDamagedHeaderByteIsRefusedOrHarmless) {
  const std::string path = StrCat(::testing::TempDir(), "cuboid-", std::random_device()(), ".nii");
  int refused = 0;
  for (int position = 0; position < 348; ++position) {
    PendingFile file(path);
    const Array voxels = CreateNifti(file, {DataType::kInt16, {3, 4, 5}}, {.sform_code = 1});
    voxels.storage->bytes()[position] = std::byte{0xff};
    file.Commit();
    try {
      const Array array = ReadNifti(path).array;
      std::vector<std::byte> values(array.bytes());
      array.Read(WholeBox(array.shape), array.type, values.data());
      EXPECT_LE(array.offset + array.bytes(), voxels.offset + voxels.bytes());
    } catch (const Error&) {
      ++refused;
    }
  }
  std::filesystem::remove(path);
  EXPECT_GE(refused, 15);  // At least the size, the axes, the type and the magic.
}

TEST(Preview, DrawsAVolumeWithoutFiniteValues) {
  Array array = Array::Dense({DataType::kFp32, {1, 2, 300}}, false);
  array.storage = std::make_shared<Storage>(array.bytes());
  std::memset(array.storage->bytes().data(), 0xff, array.bytes());
  EXPECT_TRUE(DrawPreview(array, std::nullopt, {}).starts_with("\x89PNG"));
}

TEST(Distribution, UsesNearestRanks) {
  std::vector<float> values(1000);
  std::iota(values.rbegin(), values.rend(), 1.0F);
  const Distribution times(values);
  EXPECT_EQ(times.Percentile(0), 1);
  EXPECT_EQ(times.Percentile(50), 500);
  EXPECT_EQ(times.Percentile(99.9), 999);
  EXPECT_EQ(times.Percentile(100), 1000);
  EXPECT_TRUE(std::isnan(Distribution().Percentile(50)));
}

Stage RunAgainstSleeper(const Schedule& schedule, int milliseconds) {
  Tally tally;
  const auto call = [&](int64_t) {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    return Outcome{.first_chunk = LoadClock::now()};
  };
  return RunStage(schedule, call, {}, tally);
}

// Calls are due every 5 ms and take at least 20, so call n ends at least 20 + 15 n after it is due.
TEST(Generator, OpenLoopChargesTheServerForCallsThatItHeldUp) {
  const Stage stage =
      RunAgainstSleeper({.rate = 200, .concurrency = 1, .warmup_seconds = 0, .seconds = 0.5}, 20);
  EXPECT_EQ(stage.counts.at(kOk) + stage.counts.at(kNotSent), 100);
  EXPECT_GE(stage.counts.at(kNotSent), 75);
  for (size_t n = 0; n < stage.samples.size(); ++n) {
    EXPECT_GE(stage.samples[n].latency_ms, 20 + 15 * n);
  }
}

TEST(Generator, PoissonGapsHaveTheRightMeanAndSpread) {
  const Stage stage = RunAgainstSleeper(
      {.rate = 4000, .poisson = true, .concurrency = 1, .warmup_seconds = 0, .seconds = 0.5}, 0);
  EXPECT_NEAR(Summarize(stage).requests, 2000, 300);
  int short_gaps = 0;
  for (size_t n = 1; n < stage.samples.size(); ++n) {
    if (stage.samples[n].start_seconds - stage.samples[n - 1].start_seconds < 0.5 / 4000)
      ++short_gaps;
  }
  EXPECT_NEAR(short_gaps / static_cast<double>(stage.samples.size()), 1 - std::exp(-0.5), 0.1);
}

TEST(Summarize, LeavesOutTheWarmUpAndJudgesThresholds) {
  Stage stage{.schedule = {.concurrency = 2, .seconds = 2},
              .counts = {{kOk, 3}, {"RESOURCE_EXHAUSTED", 1}}};
  // One began in the warm-up and ended in time, and one ended late.
  stage.samples = {
      {-0.5, 900, 0, 0, 0}, {0, 100, 1, 10, 50}, {1, 200, 2, 20, 100}, {1.9, 300, 3, 30, 150}};
  const Summary summary = Summarize(stage);
  EXPECT_NEAR(summary.throughput, (4 / 9.0 + 2 + 1 / 3.0) / 2, 1e-6);
  EXPECT_EQ(summary.latency.Percentile(100), 300);
  EXPECT_DOUBLE_EQ(summary.queue_share(), 0.1);
  EXPECT_DOUBLE_EQ(summary.compute_share(), 0.5);
  EXPECT_EQ(Judge({summary}, {200, 300, 1.3, 0.25}).size(), 0);
  EXPECT_EQ(Judge({summary}, {199, 299, 1.4, 0.24}).size(), 4);
  stage.schedule.rate = 2;
  EXPECT_EQ(Summarize(stage).throughput, 1.5);
}

}  // namespace
}  // namespace cuboid::client
