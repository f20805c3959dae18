// Transposes tile by tile into a buffer that stays in cache, and writes the buffer's rows out
// whole. Each cache line on either side is then touched once, whatever the strides and the
// alignment.

#include <bit>

#include "kernels/base/memory.h"
#include "kernels/ops/strided_copy/loop_nest.h"

namespace cuboid::copy {
namespace {

constexpr int64_t kTileBytes = int64_t{16} << 10;
// A tall tile reads so many lines of each column that the hardware fetches them ahead.
constexpr int64_t kTallTileBytes = int64_t{64} << 10;
constexpr int64_t kTallTileLines = 8;
// Leaves room for tiles that take in a short remainder, and for the padding of their rows.
constexpr int64_t kBufferBytes = 3 * kTallTileBytes;
// Tiles are few rows high, because long runs matter more for stores than for prefetched loads.
constexpr int64_t kMinRows = 16;
constexpr int64_t kMaxColumns = 1024;
// Loops join a side until its runs are this long.
constexpr int64_t kWantedRunBytes = 1024;

class Transposer {
 public:
  explicit Transposer(const LoopNest& nest) : nest_(nest), outer_(nest.loops) {
    source_end_ = nest.source + nest.unit;
    for (const Loop& loop : outer_) {
      source_end_ += std::max<int64_t>(loop.source, 0) * (loop.count - 1);
    }
    GatherSides();
    outer_.SortBySource();
    ChooseTile();
  }

  int64_t tiles() const { return row_tiles_ * column_tiles_ * outer_.iterations(); }

  void Run(Range tiles) const {
    alignas(kCacheLine) std::array<std::byte, kBufferBytes> buffer;
    std::array<int64_t, kMaxColumns + kCacheLine> column_offsets;
    Range tabled;
    Tile next = TileAt(tiles.begin);
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Tile tile = next;
      next = TileAt(index + 1);
      // A skewed tile also holds the columns that the one before left over.
      const Range columns = {std::max<int64_t>(tile.columns.begin - skew_, 0), tile.columns.end};
      if (columns != tabled) TableColumns(tabled = columns, column_offsets.data());
      const std::byte* runs = buffer.data() + (tile.columns.begin - columns.begin) * nest_.unit;
      if (streamed_) ForRuns(tile, runs, PrefetchEnds);
      Gather({.source = nest_.source + tile.source,
              .column_offsets = column_offsets.data(),
              .rows = tile.rows.size(),
              .columns = columns.size(),
              .tile = buffer.data(),
              .pitch = pitch_,
              .ahead = next.first - tile.first + kCacheLine - 1});
      ForRuns(tile, runs, streamed_ ? nest_.kernels->stream_units : nest_.kernels->copy_units);
    }
  }

 private:
  struct Tile {
    Range rows;
    Range columns;
    // Of its first row, before a column's offset is added.
    int64_t source;
    // Of its first column, before a row's offset is added.
    int64_t target;
    // Of its first element in the source.
    int64_t first;
  };

  // Rows are contiguous in the source and columns in the target. Short axes team up, the shorter
  // side choosing first.
  void GatherSides() {
    columns_.Append(outer_.Take(0));
    rows_.Append(outer_.Take(outer_.Find(&Loop::source, nest_.unit)));
    const auto extend = [&](Loops& side, int64_t Loop::*stride) {
      const int64_t run = side.iterations() * nest_.unit;
      const int found = run < kWantedRunBytes ? outer_.Find(stride, run) : -1;
      if (found >= 0) side.Append(outer_.Take(found));
      return found >= 0;
    };
    for (bool grew = true; grew;) {
      grew = (rows_.iterations() < columns_.iterations() && extend(rows_, &Loop::source)) ||
             extend(columns_, &Loop::target) || extend(rows_, &Loop::source);
    }
    row_count_ = rows_.iterations();
    column_count_ = columns_.iterations();
  }

  void ChooseTile() {
    const int64_t unit = nest_.unit;
    const int64_t line = kCacheLine / unit;
    const auto whole_lines = [&](int64_t count) { return std::max(count / line * line, line); };
    const bool tall =
        nest_.has_few_line_buffers && nest_.target_is_cold && column_count_ > kMaxStreams;
    const int64_t tile_bytes = tall ? kTallTileBytes : kTileBytes;
    const int64_t wanted_rows = std::max(kMinRows, tall ? kTallTileLines * line : line);
    tile_rows_ = row_count_ < 2 * wanted_rows ? row_count_ : wanted_rows;
    tile_columns_ = std::min(whole_lines(tile_bytes / std::max(tile_rows_ * unit, kTransposeBlock)),
                             kMaxColumns);
    const bool whole_rows = column_count_ <= std::min(tile_columns_ * 3 / 2, kMaxColumns);
    if (whole_rows) tile_columns_ = column_count_;
    const bool abutting = whole_rows && rows_[0].target == column_count_ * unit;
    streamed_ = nest_.target_is_cold &&
                tile_columns_ * unit * (abutting ? rows_[0].count : 1) >= kMinStreamedRun;
    if (!whole_rows && streamed_ && !RowsStartOnLines()) skew_ = line;
    // Rows an even number of lines apart would crowd into few cache sets.
    pitch_ = abutting ? column_count_ * unit
                      : RoundUp((tile_columns_ + skew_) * unit, kCacheLine) | kCacheLine;
    if (whole_rows) tile_rows_ = std::max(tile_rows_, whole_lines(tile_bytes / pitch_));
    row_tiles_ = CeilDiv(row_count_, tile_rows_);
    column_tiles_ = CeilDiv(column_count_, tile_columns_);
  }

  bool RowsStartOnLines() const {
    const auto aligned = [](const Loop& loop) { return loop.target % kCacheLine == 0; };
    return reinterpret_cast<uintptr_t>(nest_.target) % kCacheLine == 0 &&
           std::all_of(rows_.begin(), rows_.end(), aligned) &&
           std::all_of(outer_.begin(), outer_.end(), aligned);
  }

  Tile TileAt(int64_t index) const {
    const int64_t row = index % row_tiles_ * tile_rows_;
    const int64_t column = index / row_tiles_ % column_tiles_ * tile_columns_;
    const Offsets outer = outer_.At(index / row_tiles_ / column_tiles_);
    const Range columns = {column, std::min(column + tile_columns_, column_count_)};
    const int64_t source = outer.source + row * nest_.unit;
    return {.rows = {row, std::min(row + tile_rows_, row_count_)},
            .columns = columns,
            .source = source,
            .target = outer.target + columns.begin * nest_.unit,
            .first = source + columns_.At(columns.begin).source};
  }

  void TableColumns(Range columns, int64_t* offsets) const {
    const Loop inner = columns_[0];
    for (int64_t column = columns.begin; column < columns.end;) {
      const int64_t count = std::min(inner.count - column % inner.count, columns.end - column);
      const int64_t first = columns_.At(column).source;
      for (int64_t i = 0; i < count; ++i) *offsets++ = first + i * inner.source;
      column += count;
    }
  }

  void Gather(const TransposeTile& tile) const {
    const int64_t unit = nest_.unit;
    const int64_t* offsets = tile.column_offsets;
    // A whole block is read even from a shorter column, which the last ones do not allow.
    if (tile.rows * unit >= kTransposeBlock ||
        *std::max_element(offsets, offsets + tile.columns) + kTransposeBlock <=
            source_end_ - tile.source) {
      nest_.kernels->transpose[std::countr_zero(static_cast<uint64_t>(unit))](tile);
      return;
    }
    KernelsFor<CopyKernels>(Isa::kPortable)
        .transpose[std::countr_zero(static_cast<uint64_t>(unit))](tile);
  }

  template <typename Move>
  void ForRuns(const Tile& tile, const std::byte* buffer, const Move& move) const {
    const Loop inner = rows_[0];
    const int64_t run = tile.columns.size() * nest_.unit;
    for (int64_t row = tile.rows.begin; row < tile.rows.end;) {
      const int64_t count = std::min(inner.count - row % inner.count, tile.rows.end - row);
      const bool abutting = inner.target == run && pitch_ == run;
      move({.source = buffer + (row - tile.rows.begin) * pitch_,
            .target = nest_.target + tile.target + rows_.At(row).target,
            .unit = abutting ? run * count : run,
            .count = abutting ? 1 : count,
            .source_stride = pitch_,
            .target_stride = inner.target,
            .align_begin = skew_ > 0 && tile.columns.begin > 0,
            .align_end = skew_ > 0 && tile.columns.end < column_count_});
      row += count;
    }
  }

  const LoopNest& nest_;
  const std::byte* source_end_;
  Loops outer_;
  Loops rows_;
  Loops columns_;
  int64_t row_count_ = 0;
  int64_t column_count_ = 0;
  int64_t tile_rows_ = 0;
  int64_t tile_columns_ = 0;
  int64_t row_tiles_ = 0;
  int64_t column_tiles_ = 0;
  int64_t pitch_ = 0;
  bool streamed_ = false;
  // A line's worth of columns if rows are cut where their cache lines end, and otherwise 0.
  int64_t skew_ = 0;
};

}  // namespace

bool CanTranspose(const LoopNest& nest) {
  return nest.unit <= 8 && std::has_single_bit(static_cast<uint64_t>(nest.unit)) &&
         nest.loops.size() >= 2 && nest.loops[0].target == nest.unit &&
         nest.loops.Find(&Loop::source, nest.unit) > 0;
}

void RunTransposed(const Team& team, const LoopNest& nest) {
  const Transposer transposer(nest);
  ForTiles(team, nest, transposer.tiles(), [&](Range tiles) { transposer.Run(tiles); });
}

}  // namespace cuboid::copy
