// The part that direct convolution, depthwise convolution and pooling share: it cuts output planes
// into blocks for the team, and blocks into the padding-free regions that the kernels take.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/ops/description.h"
#include "kernels/ops/stencil/axis_taps.h"
#include "kernels/ops/stencil/geometry.h"
#include "kernels/simd/stencil.h"

namespace cuboid {

// Each output lies at the centre of its stencil. When transposed, each input does.
std::optional<AxisSource> StencilSource(const StencilGeometry& geometry, int axis);

struct StencilBlock {
  int64_t plane = 0;
  Range rows;
  Range columns;
  // An operator may split its output channels into parts, which are then separate tasks.
  int64_t part = 0;
  // ScratchBytes(1) bytes for this thread alone.
  std::byte* scratch = nullptr;
  // The first row that the input holds, and the first that the output and the residuals do.
  int64_t first_input_row = 0;
  int64_t first_output_row = 0;
  // Among the blocks of its plane.
  int64_t index = 0;
};

class StencilOperator : public Operator {
 public:
  // `voxel_cost` is roughly the cycles that one part of one output voxel takes.
  StencilOperator(const Machine& machine, const StencilGeometry& geometry, TensorSpec output,
                  int64_t parts, double voxel_cost);

  void Run(const RunArguments& arguments) const override;
  int64_t ScratchBytes(int threads) const override;
  int64_t SlabEnd(int64_t begin, int64_t wanted) const override;
  std::optional<Range> InputPlanes(int input, Range planes) const override;
  int64_t Portions(Range planes) const override;
  double cost() const override;
  bool TakesVoxelStrides() const override { return true; }

  // About how many steps of RunArguments::wanted_next its products take for each voxel.
  virtual double fetches_per_voxel() const { return 0; }

  // These two leave it to the caller to order streaming stores.
  virtual void RunBlock(const RunArguments& arguments, const StencilBlock& block) const;
  // Every part of the block.
  void RunAllParts(const RunArguments& arguments, StencilBlock block) const;

 protected:
  // Into how many blocks a plane is cut along each axis.
  struct BlockGrid {
    int64_t rows;
    int64_t columns;
  };
  BlockGrid GridFor(int64_t input_voxel_stride) const;
  void RunBlocks(const RunArguments& arguments, BlockGrid grid) const;

  // The region's offsets count from `input_offset` elements into the input's ring.
  virtual void RunRegion(const RunArguments& arguments, const StencilBlock& block,
                         const StencilRegion& region, int64_t input_offset) const = 0;

  const StencilGeometry& geometry() const { return geometry_; }

 private:
  StencilGeometry geometry_;
  std::array<std::vector<TapSegment>, 3> segments_;
  int64_t parts_;
  double voxel_cost_;
  int64_t cache_bytes_;
};

}  // namespace cuboid
