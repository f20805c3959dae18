// What the generic operators share: how they cut planes into tasks, and the types they compute in.
#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>

#include "kernels/base/status.h"
#include "kernels/ops/operator.h"

namespace cuboid {

// The work on one plane, seen as a matrix whose cells each touch about `cell_elements` elements.
struct TileGrid {
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t cell_elements = 1;
};

struct Tile {
  int64_t plane = 0;
  Range rows;
  Range columns;
};

// Covers the planes with tiles, and does the run's portion of them in parallel. They do not depend
// on the team.
void ForEachTile(const RunArguments& arguments, Range planes, const TileGrid& grid,
                 const std::function<void(const Tile&)>& body);

// The first axis that lies within a plane.
inline int FirstPlaneAxis(const Shape& shape) { return shape.size() == 5 ? 2 : 0; }

// The stride of each axis in bytes, given the distance between voxels in elements.
Shape ByteStrides(const TensorSpec& spec, int64_t voxel_stride);

// The type that holds every value of `type` and that arithmetic takes: FP32, FP64, INT64 or UINT64.
DataType ComputeType(DataType type);

// VisitType for those four.
template <typename Visitor>
auto VisitComputeType(DataType type, const Visitor& visit) {
  if (type == DataType::kFp32) return visit(std::type_identity<float>{});
  if (type == DataType::kFp64) return visit(std::type_identity<double>{});
  if (type == DataType::kInt64) return visit(std::type_identity<int64_t>{});
  Require(type == DataType::kUint64, "there is no arithmetic in ", type);
  return visit(std::type_identity<uint64_t>{});
}

// VisitType for FP32 and FP64.
template <typename Visitor>
auto VisitFloatType(DataType type, const Visitor& visit) {
  if (type == DataType::kFp32) return visit(std::type_identity<float>{});
  Require(type == DataType::kFp64, "only floating-point types are supported");
  return visit(std::type_identity<double>{});
}

}  // namespace cuboid
