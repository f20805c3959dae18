// What the kernel benchmark can time.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "bench/kernels/workload.h"
#include "kernels/simd/isa.h"

namespace cuboid::bench {

// A problem made ready to run, with weights prepared and all memory in place.
struct Prepared {
  // Runs once and returns the milliseconds.
  std::function<double()> run;
  // Leaves the last result in Problem::output. Empty for the limits, which compute nothing.
  std::function<void()> publish;
};

// These return nothing for a problem that the engine cannot do. The problem must outlive the
// result.
using Engine = std::optional<Prepared> (*)(Problem& problem, Isa isa, int threads);

std::optional<Prepared> PrepareCuboid(Problem& problem, Isa isa, int threads);
std::optional<Prepared> PrepareOneDnn(Problem& problem, Isa isa, int threads);
// Eigen's extract_volume_patches and contraction, as TensorFlow uses them.
std::optional<Prepared> PrepareEigen(Problem& problem, Isa isa, int threads);
// The time that a direct convolution would take at the machine's multiply-add peak.
std::optional<Prepared> PreparePeak(Problem& problem, Isa isa, int threads);
// A threaded memcpy of as many bytes as the result has.
std::optional<Prepared> PrepareMemcpy(Problem& problem, Isa isa, int threads);

template <typename Work>
double Milliseconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

}  // namespace cuboid::bench
