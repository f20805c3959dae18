#include "kernels/ops/loops/tiles.h"

#include <algorithm>

namespace cuboid {
namespace {

constexpr int64_t kTileElements = int64_t{1} << 14;
// Narrower tiles would share cache lines with their neighbours.
constexpr int64_t kColumnElements = 64;

}  // namespace

void ForEachTile(const RunArguments& arguments, Range planes, const TileGrid& grid,
                 const std::function<void(const Tile&)>& body) {
  const int64_t cells = CeilDiv(kTileElements, std::max<int64_t>(grid.cell_elements, 1));
  const int64_t width = std::min(RoundUp(cells, kColumnElements), grid.columns);
  const int64_t height = CeilDiv(cells, width);
  const int64_t across = CeilDiv(grid.columns, width);
  const int64_t tiles = across * CeilDiv(grid.rows, height);
  ParallelForPortion(arguments, planes.size() * tiles, [&](int64_t task, int) {
    const int64_t row = task % tiles / across * height;
    const int64_t column = task % across * width;
    body({planes.begin + task / tiles,
          {row, std::min(row + height, grid.rows)},
          {column, std::min(column + width, grid.columns)}});
  });
}

Shape ByteStrides(const TensorSpec& spec, int64_t voxel_stride) {
  Shape stored = spec.shape;
  if (!stored.empty()) stored.back() = voxel_stride;
  return DenseStrides(stored, SizeOf(spec.type));
}

DataType ComputeType(DataType type) {
  if (type == DataType::kFp64 || type == DataType::kUint64) return type;
  return IsFloat(type) ? DataType::kFp32 : DataType::kInt64;
}

}  // namespace cuboid
