#include "kernels/ops/index/remap.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "kernels/ops/loops/tiles.h"

namespace cuboid {
namespace {

constexpr int64_t kFilled = -1;
// Trailing axes that stay as they are move as one cell, up to this size.
constexpr int64_t kMaxCellBytes = 1024;

// The input index for an output index, or kFilled.
int64_t SourceIndex(const AxisMap& map, int64_t length, int64_t index) {
  const int64_t source = map.source ? map.source(index) : index;
  return source >= 0 && source < length ? source : kFilled;
}

struct Axis {
  AxisMap map = {1};
  int64_t length = 1;  // Of the input.
  int64_t source_stride = 0;
  int64_t target_stride = 0;

  int64_t SourceOffset(int64_t index) const {
    const int64_t source = SourceIndex(map, length, index);
    return source == kFilled ? kFilled : source * source_stride;
  }
};

// How to walk one plane: rows, each of which is a line of cells along axes[0].
struct Walk {
  int64_t cell_bytes = 0;
  std::vector<Axis> axes;  // The fastest first; at least two.
};

// Bytes of a row that are contiguous in both the input and the output.
struct Stretch {
  int64_t source;
  int64_t target;
  int64_t bytes;
};

// Joins cells into stretches until `room` is full. Advances `columns` past them.
std::span<const Stretch> FindStretches(const Walk& walk, Range& columns, std::span<Stretch> room) {
  const Axis& axis = walk.axes[0];
  if (!axis.map.source && axis.source_stride == walk.cell_bytes &&
      axis.target_stride == walk.cell_bytes) {
    const int64_t offset = columns.begin * walk.cell_bytes;
    room[0] = {offset, offset, columns.size() * walk.cell_bytes};
    columns.begin = columns.end;
    return room.first(1);
  }
  size_t count = 0;
  for (; !columns.empty() && count < room.size(); ++columns.begin) {
    const Stretch cell = {axis.SourceOffset(columns.begin), columns.begin * axis.target_stride,
                          walk.cell_bytes};
    Stretch* last = count > 0 ? &room[count - 1] : nullptr;
    if (last != nullptr && cell.target == last->target + last->bytes &&
        cell.source == (last->source == kFilled ? kFilled : last->source + last->bytes)) {
      last->bytes += cell.bytes;
    } else {
      room[count++] = cell;
    }
  }
  return room.first(count);
}

class RemapKernel final : public PlanewiseOperator {
 public:
  RemapKernel(TensorSpec output, TensorSpec input, std::vector<AxisMap> maps,
              std::span<const std::byte> fill)
      : PlanewiseOperator(std::move(output)), input_(std::move(input)), maps_(std::move(maps)) {
    for (size_t i = 0; i < fill_.size() && !fill.empty(); ++i) fill_[i] = fill[i % fill.size()];
  }

  std::optional<Range> InputPlanes(int /*input*/, Range planes) const override {
    if (input_.rank() != 5 || input_.elements() == 0 || maps_[0].source || !maps_[1].ascending) {
      return std::nullopt;
    }
    const int64_t depth = input_.shape[1];
    const auto nearest = [&](int64_t plane) {
      const int64_t index = plane % maps_[1].size;
      return plane / maps_[1].size * depth +
             (maps_[1].source ? std::clamp<int64_t>(maps_[1].source(index), 0, depth - 1) : index);
    };
    return Range{nearest(planes.begin), nearest(planes.end - 1) + 1};
  }
  bool TakesVoxelStrides() const override { return true; }

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 4); }

  void Run(const RunArguments& arguments) const override {
    const Walk walk = PlanWalk(arguments);
    TileGrid grid = {1, walk.axes[0].map.size, walk.cell_bytes / SizeOf(input_.type)};
    for (size_t axis = 1; axis < walk.axes.size(); ++axis) grid.rows *= walk.axes[axis].map.size;
    ForEachTile(arguments, arguments.planes, grid, [&](const Tile& tile) {
      const std::byte* source = SourcePlane(arguments.inputs[0], tile.plane);
      std::array<Stretch, 256> room;
      for (Range columns = tile.columns; !columns.empty();) {
        MoveRows(walk, FindStretches(walk, columns, room), tile.rows, source,
                 arguments.output.at<std::byte>(tile.plane));
      }
    });
  }

 private:
  Walk PlanWalk(const RunArguments& arguments) const {
    const Shape from = ByteStrides(input_, arguments.inputs[0].voxel_stride);
    const Shape to = ByteStrides(output(), arguments.output.voxel_stride);
    Walk walk = {SizeOf(input_.type)};
    for (int i = input_.rank(); i-- > FirstPlaneAxis(input_.shape);) {
      const Axis axis = {maps_[i], input_.shape[i], from[i], to[i]};
      const auto follows = [&](int64_t source_bytes, int64_t target_bytes) {
        return !axis.map.source && from[i] == source_bytes && to[i] == target_bytes;
      };
      Axis* last = walk.axes.empty() ? nullptr : &walk.axes.back();
      if (!axis.map.source && axis.length == 1) continue;
      if (last == nullptr && follows(walk.cell_bytes, walk.cell_bytes) &&
          walk.cell_bytes * axis.length <= kMaxCellBytes) {
        walk.cell_bytes *= axis.length;
      } else if (last != nullptr && !last->map.source &&
                 follows(last->source_stride * last->length, last->target_stride * last->length)) {
        last->map.size = last->length *= axis.length;
      } else {
        walk.axes.push_back(axis);
      }
    }
    walk.axes.resize(std::max<size_t>(walk.axes.size(), 2));
    return walk;
  }

  // Null for a plane that is all fill.
  const std::byte* SourcePlane(const Planes& input, int64_t plane) const {
    if (input_.elements() == 0) return nullptr;
    if (input_.rank() != 5) return input.data;
    const int64_t batch = SourceIndex(maps_[0], input_.shape[0], plane / maps_[1].size);
    const int64_t depth = SourceIndex(maps_[1], input_.shape[1], plane % maps_[1].size);
    if (batch == kFilled || depth == kFilled) return nullptr;
    return input.at<std::byte>(batch * input_.shape[1] + depth);
  }

  void MoveRows(const Walk& walk, std::span<const Stretch> stretches, Range rows,
                const std::byte* source_plane, std::byte* target_plane) const {
    const auto advance = [](const std::byte* source, int64_t offset) {
      return source == nullptr || offset == kFilled ? nullptr : source + offset;
    };
    const Axis& row_axis = walk.axes[1];
    while (!rows.empty()) {
      const std::byte* source = source_plane;
      std::byte* target = target_plane;
      int64_t rest = rows.begin / row_axis.map.size;
      for (const Axis& axis : std::span(walk.axes).subspan(2)) {
        source = advance(source, axis.SourceOffset(rest % axis.map.size));
        target += rest % axis.map.size * axis.target_stride;
        rest /= axis.map.size;
      }
      for (int64_t i = rows.begin % row_axis.map.size; i < row_axis.map.size && !rows.empty();
           ++i, ++rows.begin) {
        const std::byte* source_row = advance(source, row_axis.SourceOffset(i));
        for (const Stretch& stretch : stretches) {
          Move(advance(source_row, stretch.source),
               target + i * row_axis.target_stride + stretch.target, stretch.bytes);
        }
      }
    }
  }

  void Move(const std::byte* source, std::byte* target, int64_t bytes) const {
    if (source == nullptr) {
      for (int64_t done = 0; done < bytes; done += std::ssize(fill_)) {
        std::memcpy(target + done, fill_.data(), std::min(bytes - done, std::ssize(fill_)));
      }
    } else if (bytes == sizeof(float)) {
      std::memcpy(target, source, sizeof(float));  // One instruction, in place of a call.
    } else {
      std::memcpy(target, source, bytes);
    }
  }

  TensorSpec input_;
  std::vector<AxisMap> maps_;
  std::array<std::byte, 512> fill_ = {};
};

}  // namespace

std::vector<AxisMap> IdentityMaps(const Shape& shape) {
  std::vector<AxisMap> maps;
  maps.reserve(shape.size());
  for (const int64_t size : shape) maps.push_back({size});
  return maps;
}

AxisMap SliceMap(int64_t length, int64_t start, int64_t step, int64_t size) {
  if (start == 0 && size == length && (step == 1 || size == 1)) return {size};
  return {size, [=](int64_t i) { return start + i * step; }, step >= 0, static_cast<double>(start),
          static_cast<double>(step)};
}

AxisMap PadMap(int64_t length, int64_t before, int64_t after, PadMode mode) {
  const int64_t size = CheckedAdd(CheckedAdd(length, before), after);
  Require(size >= 0, "the pads ", Shape{before, after}, " remove more than an axis of ", length);
  const int64_t first = std::max<int64_t>(-before, 0);
  const int64_t kept = length - first + std::min<int64_t>(after, 0);
  if (mode == PadMode::kConstant || size == kept || size == 0) {
    return SliceMap(length, -before, 1, size);
  }
  Require(kept > 0, "an axis of ", length, " with the pads ", Shape{before, after},
          " has no element to repeat");
  const int64_t period = mode == PadMode::kWrap ? kept : std::max<int64_t>(2 * kept - 2, 1);
  const auto source = [=](int64_t i) {
    const int64_t place = i - before - first;
    if (mode == PadMode::kEdge) return first + std::clamp<int64_t>(place, 0, kept - 1);
    const int64_t phase = (place % period + period) % period;
    return first + (phase < kept ? phase : period - phase);
  };
  return {size, source, mode == PadMode::kEdge, static_cast<double>(-before)};
}

TensorSpec op::Remap::Output(Specs inputs) const {
  Require(maps.size() == inputs[0].shape.size(), "there must be one map for each axis");
  TensorSpec output = {inputs[0].type};
  for (const AxisMap& map : maps) output.shape.push_back(map.size);
  return output;
}

OperatorPtr op::Remap::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<RemapKernel>(Output(inputs), inputs[0], maps, fill);
}

std::optional<AxisSource> op::Remap::Source(int axis, Specs /*inputs*/) const {
  return AxisSource{axis, maps[axis].start, maps[axis].step};
}

}  // namespace cuboid
