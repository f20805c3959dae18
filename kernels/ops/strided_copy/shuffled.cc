// Finds the byte shuffles that make a target row out of narrow items.

#include <cstdlib>
#include <limits>
#include <numeric>

#include "kernels/ops/strided_copy/rows.h"

namespace cuboid::copy {
namespace {

constexpr int64_t kMaxItemBytes = 64;
constexpr int64_t kMaxItemStride = 256;
// Finding a pattern takes about as long as moving this many elements one by one, for each byte of
// its period.
constexpr int64_t kUnitsPerPatternByte = 8;

using Term = ShufflePattern::Term;

// Covers the block's source offsets with segments that end by `limit`. Returns how many it took, or
// more than kMaxTerms.
int FindTerms(const int64_t* offsets, int block_bytes, int64_t limit, Term* terms) {
  constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
  int count = 0;
  for (int64_t lowest = *std::min_element(offsets, offsets + block_bytes); lowest != kNone;
       ++count) {
    if (count == ShufflePattern::kMaxTerms) return count + 1;
    Term& term = terms[count];
    term.source_offset = std::min(lowest, limit - block_bytes);
    lowest = kNone;
    for (int i = 0; i < block_bytes; ++i) {
      const int64_t index = offsets[i] - term.source_offset;
      term.indices[i] = index >= 0 && index < block_bytes ? index : ShufflePattern::kSkip;
      if (index >= block_bytes) lowest = std::min(lowest, offsets[i]);
    }
  }
  return count;
}

// An item is `unit` bytes repeated by the loops `within`. Segments stay between the lowest and the
// highest byte that the period needs, so they never leave the source.
bool FindPattern(int64_t unit, const Loops& within, const Loop& along, int64_t period,
                 ShufflePattern& pattern) {
  std::array<int64_t, size_t{ShufflePattern::kMaxBlocks} * ShufflePattern::kMaxBlockBytes> offsets;
  int64_t size = unit;
  std::iota(offsets.begin(), offsets.begin() + size, 0);
  const auto repeat = [&](int64_t count, int64_t stride) {
    for (int64_t i = size; i < size * count; ++i) offsets[i] = offsets[i - size] + stride;
    size *= count;
  };
  for (const Loop& loop : within) repeat(loop.count, loop.source);
  repeat(period, along.source);
  const auto [lowest, highest] = std::minmax_element(offsets.begin(), offsets.begin() + size);
  if (*highest + 1 - *lowest < pattern.block_bytes) return false;

  pattern.source_step = along.source * period;
  pattern.terms = 0;
  std::array<int, ShufflePattern::kMaxBlocks> counts;
  for (int block = 0; block < pattern.blocks; ++block) {
    counts[block] = FindTerms(offsets.data() + int64_t{block} * pattern.block_bytes,
                              pattern.block_bytes, *highest + 1, pattern.block_terms[block].data());
    if (counts[block] > ShufflePattern::kMaxTerms) return false;
    pattern.terms = std::max(pattern.terms, counts[block]);
  }
  for (int block = 0; block < pattern.blocks; ++block) {
    auto& terms = pattern.block_terms[block];
    std::fill(terms.begin() + counts[block], terms.begin() + pattern.terms, terms[0]);
  }
  return true;
}

}  // namespace

bool TryShuffled(const Team& team, const LoopNest& nest) {
  if (nest.unit >= 32 || nest.loops.empty() || nest.loops[0].target != nest.unit) return false;
  // Short inner loops become part of the item.
  Loops loops = nest.loops;
  Loops within;
  int64_t item_bytes = nest.unit;
  while (loops.size() > 1 && loops[0].count < 16 && loops[1].target <= kMaxItemBytes &&
         loops[1].target == item_bytes * loops[0].count) {
    item_bytes = loops[1].target;
    within.Append(loops.Take(0));
  }

  // Items far apart are a transposition, which is better done a tile at a time.
  if (std::abs(loops[0].source) > kMaxItemStride) return false;

  ShufflePattern pattern;
  for (const auto& [block_bytes, shuffle] :
       {std::pair(64, nest.kernels->shuffle64), std::pair(16, nest.kernels->shuffle16)}) {
    const int64_t period_bytes = std::lcm(item_bytes, block_bytes);
    const int64_t period = period_bytes / item_bytes;
    pattern.block_bytes = block_bytes;
    pattern.blocks = static_cast<int>(period_bytes / block_bytes);
    if (shuffle == nullptr || nest.unit >= block_bytes || loops[0].count < period ||
        pattern.blocks > ShufflePattern::kMaxBlocks ||
        nest.bytes / nest.unit < period_bytes * kUnitsPerPatternByte ||
        !FindPattern(nest.unit, within, loops[0], period, pattern)) {
      continue;
    }
    RunRows(team, nest, loops, {&pattern, shuffle, item_bytes, period});
    return true;
  }
  return false;
}

}  // namespace cuboid::copy
