// A filter as the direct kernels read it. A panel is the output channels that one register tile
// holds, with their weights.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/ops/conv/problem.h"
#include "kernels/simd/stencil.h"

namespace cuboid {

class Panels {
 public:
  enum class Use { kOnePlane, kDepthTile };

  Panels(const Machine& machine, const ConvProblem& problem, Use use);

  // How many inputs go into a vector at once, which lets a few outputs fill it.
  int64_t fold() const { return fold_; }
  // The time of one tap of one voxel, in vector multiply-adds.
  double TapCost() const;
  // The vector multiply-adds that one tap of one voxel takes, and the vectors that it fills.
  int64_t products_per_tap() const { return problem_.inputs / fold_ * vectors(); }
  int64_t vectors() const { return group_vectors_ * problem_.groups; }

  int64_t count() const { return count_; }
  // A part is as many panels as stay in the cache together.
  int64_t parts() const { return CeilDiv(count_, per_part_); }
  Range PanelsOf(int64_t part) const;

  int64_t GroupOf(int64_t panel) const { return panel / per_group_; }
  // Among all the output channels.
  Range ChannelsOf(int64_t panel) const;
  // In floats.
  int64_t OffsetOf(int64_t panel) const;

  // The first of these panels, and as many more as stay in the first-level cache with it.
  PanelRun RunFrom(Range panels, const float* packed) const;

  Packing packing() const;
  void Pack(const Team& team, const float* filter, float* packed) const;

 private:
  Range VectorsInGroup(int64_t panel) const;

  ConvProblem problem_;
  int64_t fold_ = 1;
  int64_t vector_channels_;
  int64_t vector_floats_;  // The weights behind one vector of output channels.
  int64_t group_vectors_;
  int64_t per_group_;
  int64_t count_;
  int64_t per_part_;
};

}  // namespace cuboid
