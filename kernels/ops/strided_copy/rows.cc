#include "kernels/ops/strided_copy/rows.h"

#include <cstdlib>
#include <utility>

#include "kernels/base/memory.h"

namespace cuboid::copy {
namespace {

constexpr int64_t kRunBytes = int64_t{4} << 10;
constexpr int64_t kRowTileBytes = int64_t{8} << 10;
// Leaves room for tiles that take in a short remainder.
constexpr int64_t kRowBufferBytes = 4 * kRowTileBytes;
constexpr int64_t kAhead = int64_t{8} << 10;
// Items further apart than this are separate streams, of which few can be followed at once.
constexpr int64_t kNearBytes = 1024;
constexpr int64_t kFarRunBytes = 512;
// Units this long are streamed as they are.
constexpr int64_t kLongUnit = 1024;

class RowCopier {
 public:
  RowCopier(const LoopNest& nest, const Loops& loops, const RowMover& mover)
      : nest_(nest), mover_(mover), outer_(loops), along_(loops[0]) {
    outer_.Take(0);
    outer_.SortBySource();
    // A short row is continued by the loop that follows it in the target.
    const int64_t row_bytes = along_.count * mover.item_bytes;
    const int following =
        contiguous() && row_bytes < kMinStreamedRun ? outer_.Find(&Loop::target, row_bytes) : -1;
    if (!outer_.empty()) across_ = outer_.Take(std::max(following, 0));
    ChooseTile();
    ChooseStores();
  }

  int64_t tiles() const { return item_tiles_ * row_tiles_ * outer_.iterations(); }

  void Run(Range tiles) const {
    alignas(kCacheLine) std::array<std::byte, kRowBufferBytes> buffer;
    const int64_t inner_tiles = item_tiles_ * row_tiles_;
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const int64_t inner = index % inner_tiles;
      const int64_t item_tile = rows_first_ ? inner / row_tiles_ : inner % item_tiles_;
      const int64_t row = (rows_first_ ? inner % row_tiles_ : inner / item_tiles_) * tile_rows_;
      const int64_t first = item_tile * tile_items_;
      const Offsets outer = outer_.At(index / inner_tiles);
      const UnitRows tile = {
          .source = nest_.source + outer.source + row * across_.source + first * along_.source,
          .target = nest_.target + outer.target + row * across_.target + first * along_.target,
          .unit = mover_.item_bytes,
          .count = item_tile + 1 == item_tiles_ ? along_.count - first : tile_items_,
          .source_stride = along_.source,
          .target_stride = along_.target,
          .rows = std::min(tile_rows_, across_.count - row),
          .source_pitch = across_.source,
          .target_pitch = across_.target,
          .ahead = ahead_};
      if (stores_ == Stores::kStaged) {
        Stage(tile, buffer.data());
      } else if (stores_ == Stores::kStreamed) {
        nest_.kernels->stream_units(tile);
      } else {
        if (nest_.target_is_cold) PrefetchTarget(tile);
        Move(tile);
      }
    }
  }

 private:
  enum class Stores { kCached, kStreamed, kStaged };

  bool contiguous() const { return along_.target == mover_.item_bytes; }

  void ChooseTile() {
    const int64_t item = mover_.item_bytes;
    far_ = std::abs(along_.source) > kNearBytes;
    // Such a tile is moved column by column, each a cache line of the source.
    transposes_ = far_ && item < kCacheLine && across_.source == item;
    tile_items_ = CeilDiv(kRunBytes, item);
    if (transposes_) {
      tile_items_ = std::min(tile_items_, kRowBufferBytes / 2 / kCacheLine);
    } else if (far_) {
      tile_items_ = std::min(tile_items_, std::max(kMaxStreams, CeilDiv(kFarRunBytes, item)));
    }
    tile_items_ = RoundUp(tile_items_, mover_.period);
    if (along_.count < 2 * tile_items_) tile_items_ = along_.count;
    tile_rows_ = std::max<int64_t>(kRowTileBytes / (tile_items_ * item), 1);
    if (transposes_) tile_rows_ = std::max(tile_rows_, kCacheLine / item);
    tile_rows_ = std::min(tile_rows_, across_.count);
    // The last tile takes in a remainder of less than a period.
    item_tiles_ = CeilDiv(along_.count - (mover_.period - 1), tile_items_);
    row_tiles_ = CeilDiv(across_.count, tile_rows_);

    const int64_t height = std::abs(across_.source) * tile_rows_;
    const int64_t width = std::abs(along_.source) * tile_items_;
    rows_first_ = height < width;
    ahead_ = far_ ? std::clamp(2 * height, 2 * kCacheLine, kAhead)
                  : std::clamp(width, kAhead, 2 * kAhead);
  }

  void ChooseStores() {
    const int64_t item = mover_.item_bytes;
    abutting_ = contiguous() && across_.target == along_.count * item && item_tiles_ == 1;
    const int64_t run = item * (contiguous() ? tile_items_ : 1) * (abutting_ ? tile_rows_ : 1);
    if (!nest_.target_is_cold || run < kMinStreamedRun) return;
    if (mover_.pattern != nullptr && nest_.has_few_line_buffers) return;
    const bool whole_lines =
        item % kCacheLine == 0 && reinterpret_cast<uintptr_t>(nest_.target) % kCacheLine == 0;
    const bool as_they_are = !contiguous() || whole_lines || item >= kLongUnit;
    stores_ = mover_.pattern == nullptr && as_they_are ? Stores::kStreamed : Stores::kStaged;
  }

  // For runs too short to stream.
  static void PrefetchTarget(const UnitRows& tile) {
    const int64_t last = (tile.count - 1) * tile.target_stride + tile.unit - 1;
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (const int64_t offset : {int64_t{0}, last / 2, last}) {
        __builtin_prefetch(tile.target + row * tile.target_pitch + offset, 1);
      }
    }
  }

  void Move(UnitRows tile) const {
    if (transposes_) {
      std::swap(tile.count, tile.rows);
      std::swap(tile.source_stride, tile.source_pitch);
      std::swap(tile.target_stride, tile.target_pitch);
    }
    if (mover_.pattern == nullptr) return nest_.kernels->copy_units(tile);
    const int64_t last = tile.count - mover_.period;
    const int64_t periods = tile.count / mover_.period;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const std::byte* source = tile.source + row * tile.source_pitch;
      std::byte* target = tile.target + row * tile.target_pitch;
      mover_.shuffle(*mover_.pattern, source, target, periods, tile.ahead);
      if (periods * mover_.period == tile.count) continue;
      mover_.shuffle(*mover_.pattern, source + last * tile.source_stride, target + last * tile.unit,
                     1, tile.ahead);
    }
  }

  void Stage(UnitRows tile, std::byte* buffer) const {
    const int64_t run = tile.count * tile.unit;
    // The stores share the prefetching of the source, so that memory is read and written at once.
    const auto distance = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tile.source) -
                                               reinterpret_cast<uintptr_t>(buffer));
    const UnitRows runs = {.source = buffer,
                           .target = tile.target,
                           .unit = abutting_ ? run * tile.rows : run,
                           .count = abutting_ ? 1 : tile.rows,
                           .source_stride = run,
                           .target_stride = tile.target_pitch,
                           .ahead = far_ ? 0 : distance + tile.ahead + run * tile.rows / 2};
    PrefetchEnds(runs);
    tile.target = buffer;
    tile.target_pitch = run;
    Move(tile);
    nest_.kernels->stream_units(runs);
  }

  const LoopNest& nest_;
  const RowMover& mover_;
  Loops outer_;
  Loop along_;
  Loop across_ = kOnce;
  int64_t tile_items_ = 0;
  int64_t tile_rows_ = 0;
  int64_t item_tiles_ = 0;
  int64_t row_tiles_ = 0;
  int64_t ahead_ = 0;
  bool far_ = false;
  bool rows_first_ = false;
  // Whether this is a transposition of narrow items.
  bool transposes_ = false;
  // Whether a tile's rows make one run of the target.
  bool abutting_ = false;
  Stores stores_ = Stores::kCached;
};

// Cuts units that are too long for one task.
void RunLongUnits(const Team& team, const LoopNest& nest, int64_t part_bytes) {
  const int64_t parts = CeilDiv(nest.unit, part_bytes);
  const auto move = nest.target_is_cold ? nest.kernels->stream_units : nest.kernels->copy_units;
  ForTiles(team, nest, parts * nest.loops.iterations(), [&](Range tiles) {
    for (int64_t index = tiles.begin; index < tiles.end;) {
      const Offsets unit = nest.loops.At(index / parts);
      const int64_t count = std::min(parts - index % parts, tiles.end - index);
      const int64_t first = index % parts * part_bytes;
      move({.source = nest.source + unit.source + first,
            .target = nest.target + unit.target + first,
            .unit = std::min(count * part_bytes, nest.unit - first),
            .ahead = kAhead});
      index += count;
    }
  });
}

}  // namespace

void RunRows(const Team& team, const LoopNest& nest, const Loops& loops, const RowMover& mover) {
  const RowCopier copier(nest, loops, mover);
  ForTiles(team, nest, copier.tiles(), [&](Range tiles) { copier.Run(tiles); });
}

void RunUnits(const Team& team, const LoopNest& nest) {
  constexpr int64_t kPartBytes = int64_t{32} << 10;
  if (nest.loops.empty() || nest.unit > kPartBytes) return RunLongUnits(team, nest, kPartBytes);
  RunRows(team, nest, nest.loops, {.item_bytes = nest.unit});
}

}  // namespace cuboid::copy
