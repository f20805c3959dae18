// The middle stage of Winograd's algorithm: the transformed filter, and a matrix product with it
// for each point of a block of tiles.
#pragma once

#include <Eigen/Core>
#include <cstddef>
#include <cstdint>
#include <string>

#include "kernels/ops/conv/int16_filter.h"
#include "kernels/ops/conv/problem.h"
#include "kernels/ops/conv/winograd_filter.h"

namespace cuboid {

// The most tiles that a whole team takes through the stages together.
inline constexpr int64_t kTeamBlockTiles = 96;

// Tiles in memory: `points` is slot 0 of the first one.
struct TileBlock {
  Range tiles;
  float* points;
  int64_t vector_stride;
};

// Whether a product first gathers its rows, which otherwise lie in a page for each vector.
inline bool GathersRows(const ConvProblem& problem, int64_t lanes) {
  return CeilDiv(problem.inputs, lanes) >= 16 && CeilDiv(problem.outputs, lanes) >= 12;
}

// Whether a pass over the filter costs too much for each thread to make its own.
inline bool TeamSharesFilter(const Machine& machine, Products products, int64_t filter_bytes) {
  return products == Products::kCompactFp32 || filter_bytes > machine.l3_bytes / 2;
}

class PointProducts {
 public:
  PointProducts(const Machine& machine, const WinogradKernels& kernels, const ConvProblem& problem,
                const TileShape& shape, Products products);

  // For a profile, and for telling packed filters apart.
  std::string name() const;
  int64_t filter_bytes() const { return filter_bytes_; }
  int64_t ThreadScratchBytes() const;
  void Pack(const Team& team, const float* filter, std::byte* packed) const;

  struct Work {
    const std::byte* packed;
    TileBlock input;
    TileBlock output;
    int64_t phase;
    Range points;
    std::byte* scratch;
  };
  // Fetches what is in the queue meanwhile.
  void Multiply(const Work& work, PrefetchQueue& queue) const;
  // For a filter that is not in the caches, and is fetched ahead of the products.
  void MultiplyFetchingWeights(const Work& work) const;

 private:
  int64_t ProductTiles() const;
  int64_t GatheredBytes() const;
  // Of its phase, unless they are compact.
  const float* WeightsOf(const Work& work) const;
  // Calls visit(point, its product) in turn for each point and each few tiles.
  template <typename Visit>
  void ForEachProduct(const Work& work, const Visit& visit) const;
  WeightMix MixOf(const Work& work, int64_t point) const;
  void MultiplyMixing(const Work& work, int64_t point, PointProduct product) const;

  ConvProblem problem_;
  TileShape shape_;
  TileLayout layout_;
  Products products_;
  const WinogradKernels& kernels_;
  const Int16Kernels* int16_;  // Null for FP32 products.
  Int16Filter int16_filter_;
  // From the taps along the width to its points.
  Eigen::MatrixXf width_transform_;
  int64_t point_weights_;
  int64_t filter_bytes_;
};

}  // namespace cuboid
