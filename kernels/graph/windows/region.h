// The part of one volume that gets every pass under skip_background, and which window to run next.
// It only keeps the books: its caller runs the networks, and reports where they find anything.
//
// A window is chosen when something is found in one of its cells. One pass has stray finds, mostly
// near its window's faces, and each would choose eight windows or more. So what a first look is not
// sure of gets a second look: all the flips of the window that has it in its core.
//
// The region is the cells whose windows are all chosen. Sums depend on the order of their terms, so
// a cell takes its windows in their usual order only. Where the region grows, a window may
// therefore have to run again.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "kernels/graph/windows/bounds.h"
#include "kernels/graph/windows/cells.h"

namespace cuboid {

enum class Look : uint8_t { kNone, kFirst, kSecond };

struct WindowTask {
  Axes3 window = {0, 0, 0};
  // The look that its passes are still to be searched for.
  Look look = Look::kNone;
  // Whether it was skipped or run before.
  bool is_late = false;
  // The voxels that it is to be blended into. With none, it ends with its look.
  std::vector<Bounds> targets;
  // Those among them that it is the first window of.
  std::vector<Bounds> to_clear;
};

class Region {
 public:
  // Whether there may be foreground among these voxels.
  using Search = std::function<bool(const Bounds& voxels)>;

  // Both must outlive it.
  Region(const Tiling& tiling, const Cells& cells);
  static int64_t Bytes(const Tiling& tiling, const Cells& cells);
  // A first look can lead to choosing a window only if it covers some of these elements.
  static Range Surroundings(const AxisTiling& axis, int64_t window);

  // Gives up the layers of cells before `first_cells`, and takes on the layers of windows before
  // `end_windows`. Neither may move backwards.
  void MoveTo(int64_t first_cells, int64_t end_windows);

  // Nothing if all has been handed out, or if the rest depends on looks that are not reported yet.
  std::optional<WindowTask> Next();
  // Whether Next would now give this window, in full.
  bool IsNext(const Axes3& window) const;
  // Adds what is sure to the region, and makes second looks due for what is only possible. A task
  // that runs in full goes on with its own window's.
  void ReportFirstLook(WindowTask& task, const Search& sure, const Search& possible);
  void ReportSecondLook(WindowTask& task, const Search& possible);
  // Once every task is blended: searches the faces of a finished cell where they end the region,
  // and grows it there. Returns false if no cell is left to search.
  bool Grow(const Search& search);

  bool Holds(const Axes3& cell) const { return StateOf(cell).unchosen == 0; }
  // How many windows have been passed over since the last call.
  int64_t TakeSkipped();

 private:
  struct WindowState {
    bool is_chosen = false;
    bool awaits_first_look = false;
    bool needs_second_look = false;
    bool has_had_second_look = false;
  };
  // Both count its windows.
  struct CellState {
    int32_t unchosen = 0;
    int32_t added = 0;
  };

  WindowState& StateOfWindow(const Axes3& window) { return windows_[RankIn(all_windows_, window)]; }
  CellState& StateOf(const Axes3& cell) { return states_[RankIn(all_cells_, cell)]; }
  const CellState& StateOf(const Axes3& cell) const { return states_[RankIn(all_cells_, cell)]; }
  Bounds VoxelsOf(const Axes3& cell) const;
  Bounds WindowsOf(const Axes3& cell) const;
  // Without those that were given up.
  Bounds CellsOf(const Axes3& window) const;

  bool Awaits(const Axes3& cell, const Axes3& window) const;
  bool IsDue(const Axes3& window) const;
  WindowTask FullTask(const Axes3& window);
  // Returns whether it was due. It must then be reported.
  bool TakeLook(const Axes3& window, Look look);
  std::optional<WindowTask> LookAround(const Axes3& window, Look look);
  void ExploreFirstLook(const Bounds& voxels, const Search& sure, const Search& possible);
  void Explore(const Bounds& voxels, const Axes3& margin, const Search& search);
  void Include(const Bounds& cells);
  void Choose(const Axes3& window);

  const Tiling& tiling_;
  const Cells& cells_;
  Axes3 margin_;
  Bounds all_windows_;
  Bounds all_cells_;
  std::vector<WindowState> windows_;
  std::vector<CellState> states_;
  // The ranks of the finished cells that Grow has yet to search.
  Shape finished_;
  int64_t first_cells_ = 0;
  int looks_awaited_ = 0;
  int64_t skipped_ = 0;

  // Ranks of windows: the next to consider, the first that has never been considered, the first
  // that may lack a look around it, and the end of those taken on.
  int64_t cursor_ = 0;
  int64_t fresh_ = 0;
  int64_t scout_ = 0;
  int64_t end_ = 0;
};

}  // namespace cuboid
