#include "kernels/ops/scan/components.h"

#include <atomic>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid::scan {
namespace {

using Link = std::atomic_ref<int32_t>;
constexpr auto kRelaxed = std::memory_order_relaxed;

int64_t NumberBytes(const Index3& size) {
  return RoundUp(4 * (size[0] + 1 + size[0] * size[1] * size[2]), 64);
}
PerThread<Components::Run> RunSpace(const Index3& size) { return {2 * size[1] * size[2]}; }
PerThread<uint16_t> RowSpace(const Index3& size) { return {size[2]}; }

}  // namespace

void Components::RequireCountable(const Index3& size) {
  Require(size[0] * size[1] * size[2] < std::numeric_limits<int32_t>::max(),
          "connected parts are only found in fewer than 2^31 voxels, not in ", size[0], "x",
          size[1], "x", size[2]);
}

int64_t Components::ScratchBytes(const Index3& size, int threads) {
  return NumberBytes(size) + RunSpace(size).bytes(threads) + RowSpace(size).bytes(threads);
}

Components::Components(const Team& team, const Index3& size, int connectivity, GroupsOfRow groups,
                       const std::function<int32_t(int64_t plane, const Run&)>& weigh,
                       std::byte* scratch)
    : team_(team),
      size_(size),
      groups_(std::move(groups)),
      first_runs_(reinterpret_cast<int32_t*>(scratch)),
      links_(first_runs_ + size[0] + 1),
      runs_(scratch + NumberBytes(size)),
      rows_(runs_ + RunSpace(size).bytes(team.threads)) {
  const int64_t depth = size[0];
  std::fill_n(first_runs_, depth + 1, 0);
  ForEachPlane(
      [&](int64_t plane, Runs runs) { first_runs_[plane] = static_cast<int32_t>(runs.size()); });
  std::exclusive_scan(first_runs_, first_runs_ + depth + 1, first_runs_, 0);
  const int32_t count = first_runs_[depth];
  std::iota(links_, links_ + count, 0);

  constexpr int64_t kTaskPlanes = 4;
  ParallelFor(team, CeilDiv(depth, kTaskPlanes), [&](int64_t task, int thread) {
    const int64_t first = task * kTaskPlanes;
    Runs before = first > 0 ? FindRuns(first - 1, thread, 1) : Runs();
    for (int64_t plane = first; plane < std::min(first + kTaskPlanes, depth); ++plane) {
      const Runs runs = FindRuns(plane, thread, static_cast<int>(plane % 2));
      JoinRows(runs, runs, 1, connectivity > 1 ? 1 : 0);
      JoinRows(runs, before, 0, connectivity > 1 ? 1 : 0);
      if (connectivity > 1) {
        for (const int apart : {-1, 1}) JoinRows(runs, before, apart, connectivity > 2 ? 1 : 0);
      }
      before = runs;
    }
  });

  // Links lead backwards, so one pass takes each straight to its part.
  for (int32_t run = 0; run < count; ++run) {
    const int32_t link = links_[run];
    links_[run] = link == run ? -1 : links_[link] < 0 ? link : links_[link];
  }
  ForEachPlane([&](int64_t plane, Runs runs) {
    for (const Run& run : runs) {
      const int32_t weight = weigh(plane, run);
      if (weight > 0) Link(links_[PartOf(run)]).fetch_sub(weight, kRelaxed);
    }
  });
}

void Components::ForEachPlane(const std::function<void(int64_t plane, Runs runs)>& visit) const {
  ParallelFor(team_, size_[0],
              [&](int64_t plane, int thread) { visit(plane, FindRuns(plane, thread, 0)); });
}

int32_t Components::PartOf(const Run& run) const {
  const int32_t link = Link(links_[run.number]).load(kRelaxed);
  return link < 0 ? run.number : link;
}

int32_t Components::WeightOf(int32_t part) const { return -1 - links_[part]; }

Components::Runs Components::FindRuns(int64_t plane, int thread, int slot) const {
  Run* runs = RunSpace(size_).at(runs_, thread) + slot * size_[1] * size_[2];
  uint16_t* groups = RowSpace(size_).at(rows_, thread);
  const auto width = static_cast<int32_t>(size_[2]);
  int32_t count = 0;
  for (int32_t row = 0; row < size_[1]; ++row) {
    groups_(plane, row, groups, thread);
    for (int32_t begin = 0, end = 0; begin < width; begin = end) {
      const uint16_t group = groups[begin];
      // Most runs are long, so they are first followed four voxels at a time.
      const uint64_t four = group * uint64_t{0x0001000100010001};
      while (end + 4 <= width && std::memcmp(groups + end, &four, sizeof(four)) == 0) end += 4;
      while (end < width && groups[end] == group) ++end;
      if (group == 0) continue;
      runs[count] = {row, begin, end, group, first_runs_[plane] + count};
      ++count;
    }
  }
  return {runs, static_cast<size_t>(count)};
}

// Joins each of `later` to those of `earlier`, `rows_apart` rows up, that come within `reach`.
void Components::JoinRows(Runs later, Runs earlier, int rows_apart, int reach) {
  auto first = earlier.begin();
  for (const Run& run : later) {
    const int32_t row = run.row - rows_apart;
    while (first != earlier.end() &&
           (first->row < row || (first->row == row && first->end + reach <= run.begin))) {
      ++first;
    }
    for (auto other = first;
         other != earlier.end() && other->row == row && other->begin < run.end + reach; ++other) {
      if (other->group == run.group) Join(run.number, other->number);
    }
  }
}

int32_t Components::Root(int32_t run) {
  for (;;) {
    const int32_t parent = Link(links_[run]).load(kRelaxed);
    const int32_t above = Link(links_[parent]).load(kRelaxed);
    if (above == parent) return parent;
    Link(links_[run]).store(above, kRelaxed);
    run = above;
  }
}

// The later root goes under the earlier, so the result does not depend on the threads' timing.
void Components::Join(int32_t a, int32_t b) {
  for (;;) {
    a = Root(a);
    b = Root(b);
    if (a == b) return;
    if (a < b) std::swap(a, b);
    int32_t expected = a;
    if (Link(links_[a]).compare_exchange_weak(expected, b, kRelaxed)) return;
  }
}

}  // namespace cuboid::scan
