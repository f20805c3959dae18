#include "kernels/graph/windows/region.h"

#include <algorithm>
#include <utility>

#include "kernels/graph/windows/zones.h"

namespace cuboid {
namespace {

// Neighbours in a row become one, since the blender works in rows.
void Append(std::vector<Bounds>& list, const Bounds& voxels) {
  if (!list.empty() && list.back()[0] == voxels[0] && list.back()[1] == voxels[1] &&
      list.back()[2].end == voxels[2].begin) {
    list.back()[2].end = voxels[2].end;
  } else {
    list.push_back(voxels);
  }
}

// Around what a look finds, in voxels. The ensemble's border seldom lies further than this from one
// pass's, so the region seldom grows.
int64_t Margin(const AxisTiling& axis) {
  return std::min(std::max<int64_t>(axis.window() / 32, 2), axis.window());
}

// The windows whose second look can choose this one.
Range CentredNear(const AxisTiling& axis, int64_t window) {
  const Range covered = axis.Covered(window);
  return axis.CentredOn({covered.begin - Margin(axis), covered.end + Margin(axis)});
}

}  // namespace

Region::Region(const Tiling& tiling, const Cells& cells)
    : tiling_(tiling),
      cells_(cells),
      margin_{Margin(tiling[0]), Margin(tiling[1]), Margin(tiling[2])},
      all_windows_(BoundsFrom([&](int a) {
        return Range{0, tiling[a].count()};
      })),
      all_cells_(BoundsFrom([&](int a) {
        return Range{0, cells[a].count()};
      })),
      windows_(CountIn(all_windows_)),
      states_(CountIn(all_cells_)) {
  ForEachIn(all_cells_, [&](const Axes3& cell) {
    StateOf(cell).unchosen = static_cast<int32_t>(CountIn(WindowsOf(cell)));
  });
  for (const int64_t z : cells[0].first_look()) {
    for (const int64_t y : cells[1].first_look()) {
      for (const int64_t x : cells[2].first_look())
        StateOfWindow({z, y, x}).awaits_first_look = true;
    }
  }
}

int64_t Region::Bytes(const Tiling& tiling, const Cells& cells) {
  int64_t window_bytes = sizeof(WindowState);
  // The list of finished cells may have room for each twice.
  int64_t cell_bytes = sizeof(CellState) + 2 * sizeof(int64_t);
  for (int a = 0; a < 3; ++a) {
    window_bytes = CheckedMul(window_bytes, tiling[a].count());
    cell_bytes = CheckedMul(cell_bytes, cells[a].count());
  }
  return CheckedAdd(window_bytes, cell_bytes);
}

Range Region::Surroundings(const AxisTiling& axis, int64_t window) {
  const Range centred = CentredNear(axis, window);
  return {axis.Core(centred.begin).begin, axis.Core(centred.end - 1).end};
}

void Region::MoveTo(int64_t first_cells, int64_t end_windows) {
  first_cells_ = first_cells;
  end_ = RankIn(all_windows_, {end_windows, 0, 0});
}

std::optional<WindowTask> Region::Next() {
  while (cursor_ < end_) {
    const Axes3 window = AtRank(all_windows_, cursor_);
    if (!windows_[cursor_].is_chosen) {
      // Looks are put off until they decide something, since a chosen window's look is free. While
      // one is under way, those of later windows keep the other groups of threads busy.
      scout_ = std::max(scout_, cursor_);
      for (; scout_ < end_ && (scout_ == cursor_ || looks_awaited_ > 0); ++scout_) {
        if (windows_[scout_].is_chosen) continue;
        if (auto look = LookAround(AtRank(all_windows_, scout_), Look::kFirst)) return look;
      }
      if (looks_awaited_ > 0) return std::nullopt;
      if (auto look = LookAround(window, Look::kSecond)) return look;
    }
    const bool is_late = cursor_ < fresh_;
    fresh_ = std::max(fresh_, ++cursor_);
    if (IsDue(window)) {
      WindowTask task = FullTask(window);
      task.is_late = is_late;
      return task;
    }
    if (!is_late) ++skipped_;
  }
  return std::nullopt;
}

bool Region::IsNext(const Axes3& window) const {
  return cursor_ < end_ && cursor_ == RankIn(all_windows_, window) && IsDue(window);
}

void Region::ReportFirstLook(WindowTask& task, const Search& sure, const Search& possible) {
  --looks_awaited_;
  const Bounds voxels = BoundsFrom([&](int a) { return tiling_[a].Covered(task.window[a]); });
  if (possible(voxels)) ExploreFirstLook(voxels, sure, possible);
  const bool goes_on = !task.targets.empty() && TakeLook(task.window, Look::kSecond);
  task.look = goes_on ? Look::kSecond : Look::kNone;
}

void Region::ReportSecondLook(WindowTask& task, const Search& possible) {
  --looks_awaited_;
  task.look = Look::kNone;
  Explore(BoundsFrom([&](int a) { return tiling_[a].Core(task.window[a]); }), margin_, possible);
}

bool Region::Grow(const Search& search) {
  if (finished_.empty()) return false;
  Explore(VoxelsOf(AtRank(all_cells_, finished_.back())), {1, 1, 1}, search);
  finished_.pop_back();
  return true;
}

int64_t Region::TakeSkipped() { return std::exchange(skipped_, 0); }

Bounds Region::VoxelsOf(const Axes3& cell) const {
  return BoundsFrom([&](int a) { return cells_[a].Elements(cell[a]); });
}

Bounds Region::WindowsOf(const Axes3& cell) const {
  return BoundsFrom([&](int a) { return cells_[a].Windows(cell[a]); });
}

Bounds Region::CellsOf(const Axes3& window) const {
  Bounds cells =
      BoundsFrom([&](int a) { return cells_[a].Touching(tiling_[a].Covered(window[a])); });
  cells[0].begin = std::max(cells[0].begin, first_cells_);
  return cells;
}

bool Region::Awaits(const Axes3& cell, const Axes3& window) const {
  return StateOf(cell).added == RankIn(WindowsOf(cell), window);
}

bool Region::IsDue(const Axes3& window) const {
  return windows_[RankIn(all_windows_, window)].is_chosen &&
         AnyIn(CellsOf(window),
               [&](const Axes3& cell) { return Holds(cell) && Awaits(cell, window); });
}

// It also goes into cells outside the region, which then need not run it again if they join.
WindowTask Region::FullTask(const Axes3& window) {
  WindowTask task = {window, TakeLook(window, Look::kFirst)    ? Look::kFirst
                             : TakeLook(window, Look::kSecond) ? Look::kSecond
                                                               : Look::kNone};
  ForEachIn(CellsOf(window), [&](const Axes3& cell) {
    if (!Awaits(cell, window)) return;
    int32_t& added = StateOf(cell).added;
    Append(task.targets, VoxelsOf(cell));
    if (added == 0) Append(task.to_clear, VoxelsOf(cell));
    if (++added == CountIn(WindowsOf(cell))) finished_.push_back(RankIn(all_cells_, cell));
  });
  return task;
}

bool Region::TakeLook(const Axes3& window, Look look) {
  WindowState& state = StateOfWindow(window);
  const bool is_due = look == Look::kFirst ? std::exchange(state.awaits_first_look, false)
                                           : state.needs_second_look &&
                                                 !std::exchange(state.has_had_second_look, true);
  if (is_due) ++looks_awaited_;
  return is_due;
}

// One such look that is still to come and could lead to choosing `window`.
std::optional<WindowTask> Region::LookAround(const Axes3& window, Look look) {
  const Bounds near = BoundsFrom([&](int a) {
    const AxisTiling& axis = tiling_[a];
    return look == Look::kFirst ? axis.Covering(Surroundings(axis, window[a]))
                                : CentredNear(axis, window[a]);
  });
  std::optional<WindowTask> task;
  AnyIn(near, [&](const Axes3& other) {
    if (TakeLook(other, look)) task = WindowTask{other, look};
    return task.has_value();
  });
  return task;
}

// Adds what is sure to the region, and asks for second looks wherever what is possible reaches
// further. That ignores the region so far, which depends on the order of the looks.
void Region::ExploreFirstLook(const Bounds& voxels, const Search& sure, const Search& possible) {
  const Bounds around = BoundsFrom([&](int a) {
    return cells_[a].Touching({voxels[a].begin - margin_[a], voxels[a].end + margin_[a]});
  });
  std::vector<bool> is_reached(CountIn(around));
  const auto reaches_more = [&](const Bounds& near) {
    return AnyIn(near, [&](const Axes3& cell) { return !is_reached[RankIn(around, cell)]; });
  };
  ForEachZone(cells_, voxels, margin_, [&](const Bounds& zone, const Bounds& near) {
    if (!reaches_more(near) || !sure(zone)) return;
    Include(near);
    ForEachIn(near, [&](const Axes3& cell) { is_reached[RankIn(around, cell)] = true; });
  });
  const Bounds centred = BoundsFrom([&](int a) { return tiling_[a].CentredOn(voxels[a]); });
  ForEachIn(centred, [&](const Axes3& window) {
    const Bounds seen = BoundsFrom([&](int a) {
      const Range core = tiling_[a].Core(window[a]);
      return Range{std::max(core.begin, voxels[a].begin), std::min(core.end, voxels[a].end)};
    });
    bool& is_needed = StateOfWindow(window).needs_second_look;
    ForEachZone(cells_, seen, margin_, [&](const Bounds& zone, const Bounds& near) {
      is_needed = is_needed || (reaches_more(near) && possible(zone));
    });
  });
}

// Adds to the region all within `margin` of the foreground among `voxels`.
void Region::Explore(const Bounds& voxels, const Axes3& margin, const Search& search) {
  ForEachZone(cells_, voxels, margin, [&](const Bounds& zone, const Bounds& near) {
    if (AnyIn(near, [&](const Axes3& cell) { return !Holds(cell); }) && search(zone)) Include(near);
  });
}

void Region::Include(const Bounds& cells) {
  ForEachIn(cells, [&](const Axes3& cell) {
    if (!Holds(cell)) ForEachIn(WindowsOf(cell), [&](const Axes3& window) { Choose(window); });
  });
}

void Region::Choose(const Axes3& window) {
  if (std::exchange(StateOfWindow(window).is_chosen, true)) return;
  const Bounds cells =
      BoundsFrom([&](int a) { return cells_[a].Touching(tiling_[a].Covered(window[a])); });
  ForEachIn(cells, [&](const Axes3& cell) {
    CellState& state = StateOf(cell);
    if (--state.unchosen > 0 || cell[0] < first_cells_) return;
    cursor_ = std::min(cursor_, RankIn(all_windows_, AtRank(WindowsOf(cell), state.added)));
  });
}

}  // namespace cuboid
