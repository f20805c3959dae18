// Microkernels that only move bytes. They know an element's width and never its type. Strides are
// in bytes, and nothing needs alignment.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/simd/isa.h"

namespace cuboid {

// Copies rows x count units of `unit` bytes each.
struct UnitRows {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  int64_t unit = 1;
  int64_t count = 1;
  int64_t source_stride = 0;
  int64_t target_stride = 0;
  int64_t rows = 1;
  int64_t source_pitch = 0;
  int64_t target_pitch = 0;
  // How far past each source address to prefetch.
  int64_t ahead = 0;
  // For streaming runs that others continue: moves that end of each unit back to the start of its
  // cache line in the target, so that no line is written in two parts.
  bool align_begin = false;
  bool align_end = false;
};

// The least that a transposition reads from each column. It may also write this far past each row.
inline constexpr int64_t kTransposeBlock = 16;

// Element j of row i of the tile comes from source + column_offsets[j] + i * width.
struct TransposeTile {
  const std::byte* source = nullptr;
  const int64_t* column_offsets = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  // Has room for at least kTransposeBlock bytes' worth of rows.
  std::byte* tile = nullptr;
  int64_t pitch = 0;
  int64_t ahead = 0;
};

// A contiguous row whose bytes come from the source in a pattern that repeats: few channels being
// joined or parted, every n-th pixel, a reversal. Each block of a period is put together from
// `terms` segments of the source, each as wide as a block.
struct ShufflePattern {
  static constexpr int kMaxTerms = 8;
  static constexpr int kMaxBlocks = 16;
  static constexpr int kMaxBlockBytes = 64;
  static constexpr uint8_t kSkip = 0x80;

  struct Term {
    int64_t source_offset;
    // For each byte of the block, its place in the segment or kSkip.
    std::array<uint8_t, kMaxBlockBytes> indices;
  };

  int block_bytes;
  int blocks;
  int terms;
  // How far the source advances in one period.
  int64_t source_step;
  std::array<std::array<Term, kMaxTerms>, kMaxBlocks> block_terms;
};

struct CopyKernels {
  using Shuffle = void (*)(const ShufflePattern& pattern, const std::byte* source,
                           std::byte* target, int64_t periods, int64_t ahead);

  void (*copy_units)(const UnitRows& rows);
  // Writes the whole cache lines of each unit past the caches. `fence` must follow before another
  // thread reads them.
  void (*stream_units)(const UnitRows& rows);
  void (*fence)();
  // For elements of 1, 2, 4 and 8 bytes.
  std::array<void (*)(const TransposeTile& tile), 4> transpose;
  // For blocks of 16 and of 64 bytes. Null where the CPU has no such instruction.
  Shuffle shuffle16;
  Shuffle shuffle64;

  template <Isa>
  static const CopyKernels& Compiled();
};

}  // namespace cuboid
