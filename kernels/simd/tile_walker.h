// Cuts a stencil region into register tiles.
#pragma once

#include "kernels/simd/stencil.h"
#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {

// A vector store that straddled two cache lines could not be read back until the last tile's
// results had reached the cache.
struct alignas(64) Tile {
  const float* inputs[kMaxTileVoxels];
  int64_t voxels[kMaxTileVoxels];
  int count;
};

// Deals a region's voxels out in tiles, which run on from one row into the next.
class TileWalker {
 public:
  TileWalker(const StencilRegion& region, const float* input)
      : region_(region), input_(input), left_(region.rows * region.columns) {
    constexpr int64_t kAhead = 1024;
    if (region.wanted_next || region.tap_row_count == 0 || region.input_column_step > kAhead / 8)
      return;
    prefetch_step_ = region.input_column_step;
    prefetch_offset_ = region.tap_rows[region.tap_row_count - 1].input_offset + kAhead +
                       kMaxTileVoxels * region.input_column_step;
  }

  bool done() const { return left_ == 0; }

  // Fills all kVoxels entries, repeating the first where the region runs out. Returns whether they
  // all follow one another in a row.
  template <int kVoxels>
  HWY_INLINE bool Take(Tile& tile) {
    const int count = tile.count = static_cast<int>(std::min<int64_t>(left_, kVoxels));
    left_ -= count;
    if (column_ + kVoxels <= region_.columns) {
      const float* input = Input();
      const int64_t voxel = Voxel();
      const int64_t input_step = region_.input_column_step;
      const int64_t voxel_step = region_.voxel_column_step;
      CUBOID_UNROLL for (int m = 0; m < kVoxels; ++m) {
        tile.inputs[m] = input + m * input_step;
        tile.voxels[m] = voxel + m * voxel_step;
      }
      Advance(kVoxels);
      // The stencil's last row is the one that no earlier tile has brought into the cache.
      for (int64_t i = 0; i < prefetch_step_ * kVoxels; i += kLineFloats) {
        Prefetch<2>(input, prefetch_offset_ + i);
      }
      return true;
    }
    for (int m = 0; m < kVoxels; ++m) {
      tile.inputs[m] = m < count ? Input() : tile.inputs[0];
      tile.voxels[m] = m < count ? Voxel() : tile.voxels[0];
      Advance(1);
    }
    return false;
  }

 private:
  const float* Input() const {
    return input_ + row_ * region_.input_row_step + column_ * region_.input_column_step;
  }
  int64_t Voxel() const {
    return region_.first_voxel + row_ * region_.voxel_row_step +
           column_ * region_.voxel_column_step;
  }
  void Advance(int columns) {
    column_ += columns;
    if (column_ < region_.columns) return;
    column_ = 0;
    ++row_;
  }

  const StencilRegion& region_;
  const float* input_;
  int64_t left_;
  int64_t row_ = 0;
  int64_t column_ = 0;
  int64_t prefetch_step_ = 0;
  int64_t prefetch_offset_ = 0;
};

}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
