// The machine's limits. Compiled for the machine that runs it, so it uses its widest vectors.
#include <cstring>

#include "bench/kernels/engines.h"
#include "kernels/base/parallel.h"

namespace cuboid::bench {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Vector = float __attribute__((vector_size(kVectorBytes)));

constexpr int kChains = 12;
constexpr int64_t kRounds = 500'000;

volatile float seed = 0.5F;

void MultiplyAdd() {
  Vector sums[kChains];
  const Vector factor = Vector{} + seed;
  for (int i = 0; i < kChains; ++i) sums[i] = factor + static_cast<float>(i);
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  [[maybe_unused]] const volatile float kept = sums[0][0] + sums[0][kVectorBytes / 4 - 1];
}

}  // namespace

std::optional<Prepared> PreparePeak(Problem& problem, Isa /*isa*/, int threads) {
  if (!problem.workload.is_convolution()) return std::nullopt;
  const double flops = 0.5 * kVectorBytes * kChains * kRounds * threads;
  return Prepared{[=, share = problem.workload.DirectFlops() / flops] {
    return share * Milliseconds([&] {
             ParallelFor({threads}, threads, [](int64_t, int) { MultiplyAdd(); });
           });
  }};
}

std::optional<Prepared> PrepareMemcpy(Problem& problem, Isa /*isa*/, int threads) {
  if (problem.workload.is_convolution()) return std::nullopt;
  const auto source = std::make_shared<Buffer>(problem.workload.output.bytes());
  std::memset(source->data(), 1, source->size());
  return Prepared{[=, target = problem.output.data()] {
    return Milliseconds([&] {
      ParallelFor({threads}, threads, [&](int64_t task, int) {
        const Range part = EvenPart(source->size(), threads, task);
        std::memcpy(target + part.begin, source->data() + part.begin, part.size());
      });
    });
  }};
}

}  // namespace cuboid::bench
