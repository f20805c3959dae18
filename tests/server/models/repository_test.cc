// The plan cache and the repository's accounts. tests/e2e has their behaviour as clients see it.
#include "server/models/repository.h"

#include <gtest/gtest.h>

#include <filesystem>

#include "tests/support/run_plan.h"
#include "tests/support/tensors.h"

namespace cuboid::testing {
namespace {

constexpr const char* kModel = "phantom_unet";

RepositoryOptions DemoOptions() { return {.directory = CUBOID_DEMO_MODEL_DIR}; }

PlanRequest Request(int64_t depth) {
  return {{{"image", {DataType::kFp32, {1, 1, depth, 8, 12}}}}};
}

TEST(PlanCache, TellsRequestsApart) {
  const Repository repository(DemoOptions());
  const ServedModelPtr model = repository.Find(kModel);
  const PlanPtr plan = model->PlanFor(Request(8), {});
  const auto is_shared = [&](void (*change)(PlanRequest&)) {
    PlanRequest request = Request(8);
    change(request);
    return model->PlanFor(request, {}) == plan;
  };
  EXPECT_TRUE(is_shared([](PlanRequest& r) { r.parameters["priority"] = int64_t{3}; }));
  EXPECT_FALSE(is_shared([](PlanRequest& r) { r.parameters["argmax"] = true; }));
  EXPECT_FALSE(is_shared([](PlanRequest& r) { r.inputs[0].spec.shape[2] = 4; }));
  EXPECT_FALSE(is_shared([](PlanRequest& r) { r.options.threads = 2; }));
  EXPECT_FALSE(is_shared([](PlanRequest& r) { r.options.transfer = Transfer::kInOrder; }));
  EXPECT_FALSE(is_shared([](PlanRequest& r) { r.options.memory_budget = 1 << 20; }));
}

TEST(PlanCache, ForgetsTheLeastRecentlyUsed) {
  RepositoryOptions options = DemoOptions();
  options.plan_cache_entries = 2;
  const Repository repository(options);
  const auto plan = [&](int64_t depth) {
    return repository.Find(kModel)->PlanFor(Request(depth), {});
  };
  // Holding a cached plan takes it out of the repository's account.
  const auto is_cached = [&](int64_t depth) {
    const int64_t before = repository.resident_bytes();
    const PlanPtr held = plan(depth);
    return repository.resident_bytes() < before;
  };
  for (const int64_t depth : {4, 8, 4, 12}) plan(depth);
  EXPECT_TRUE(is_cached(4));
  EXPECT_FALSE(is_cached(8));
}

TEST(PlanCache, SharesAPlanThatIsHeldButTooLargeToKeep) {
  RepositoryOptions options = DemoOptions();
  options.plan_cache_bytes = 1;
  Repository repository(options);
  const int64_t weights = repository.resident_bytes();
  PlanPtr held = repository.Find(kModel)->PlanFor(Request(8), {});
  EXPECT_EQ(repository.Find(kModel)->PlanFor(Request(8), {}), held);
  held.reset();
  EXPECT_EQ(repository.resident_bytes(), weights);
}

TEST(PlanCache, DropsAPlanThatOutlivesItsModel) {
  Repository repository(DemoOptions());
  PlanPtr held = repository.Find(kModel)->PlanFor(Request(8), {});
  repository.Unload(kModel);
  held.reset();
  EXPECT_EQ(repository.resident_bytes(), 0);
}

TEST(PlanCache, StaysWithinItsBytes) {
  RepositoryOptions options = DemoOptions();
  options.plan_cache_bytes = 200'000;
  const Repository repository(options);
  const int64_t weights = repository.resident_bytes();
  for (int64_t depth = 4; depth <= 100; depth += 4) {
    repository.Find(kModel)->PlanFor(Request(depth), {});
    EXPECT_GT(repository.resident_bytes(), weights);
    EXPECT_LE(repository.resident_bytes(), weights + options.plan_cache_bytes);
  }
}

TEST(Repository, CountsAModelUntilItsLastRequestEnds) {
  Repository repository(DemoOptions());
  ServedModelPtr held = repository.Find(kModel);
  repository.Unload(kModel);
  EXPECT_THROW(repository.Find(kModel), Error);

  Random random(1);
  const PlanRequest request = Request(8);
  const Tensor image = RandomTensor(random, request.inputs[0].spec);
  const auto scores = RunPlan(*held->PlanFor(request, {}), request.options, {image.view()});
  EXPECT_EQ(scores[0].spec().shape, (Shape{1, 4, 8, 8, 12}));
  EXPECT_GT(repository.resident_bytes(), 200'000);
  held.reset();
  EXPECT_EQ(repository.resident_bytes(), 0);
}

TEST(Repository, RefusesABatchTooLargeToPlan) {
  PlanRequest request = Request(8);
  request.inputs[0].spec.shape[0] = int64_t{1} << 32;
  EXPECT_THROW(Repository(DemoOptions()).Find(kModel)->PlanFor(request, {}), Error);
}

TEST(Repository, PlansShareTheirPackedWeights) {
  const Repository repository(DemoOptions());
  BufferPool buffers(0);
  WeightCache weights(int64_t{1} << 30);
  const auto packed_after = [&](int threads) {
    PlanRequest request = Request(8);
    request.options.threads = threads;
    const PlanPtr plan = repository.Find(kModel)->PlanFor(request, {});
    Random random(2);
    const Tensor image = RandomTensor(random, request.inputs[0].spec);
    Tensor scores(plan->info().outputs[0].spec);
    const auto execution = plan->Start({&buffers, &weights, {image.data()}, {scores.data()}});
    while (execution->Step({}) != Execution::State::kDone) {
    }
    return weights.bytes();
  };
  const int64_t packed = packed_after(1);
  EXPECT_GT(packed, 0);
  EXPECT_EQ(packed_after(2), packed);
}

}  // namespace
}  // namespace cuboid::testing
