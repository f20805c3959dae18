#include "kernels/simd/copy_kernels.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/simd/target.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

constexpr int64_t kLine = 64;
using Bytes = hn::ScalableTag<uint8_t>;
constexpr int64_t kVector = hn::MaxLanes(Bytes());

template <typename T = uint8_t>
HWY_INLINE const T* As(const std::byte* data) {
  return reinterpret_cast<const T*>(data);
}
template <typename T = uint8_t>
HWY_INLINE T* As(std::byte* data) {
  return reinterpret_cast<T*>(data);
}

// The address may lie outside any object, so it is never formed as a pointer sum.
HWY_INLINE void Prefetch(const std::byte* data, int64_t ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + ahead), 0,
                     2);
}

template <int64_t kBytes>
HWY_INLINE void MoveFixed(const std::byte* source, std::byte* target) {
  if constexpr (kBytes >= 32 && kVector >= 32) {
    constexpr hn::CappedTag<uint8_t, kBytes> d;
    for (size_t i = 0; i < kBytes; i += hn::MaxLanes(d)) {
      hn::StoreU(hn::LoadU(d, As(source + i)), d, As(target + i));
    }
  } else {
    std::memcpy(target, source, kBytes);
  }
}

// Each of these moves one unit.
template <int64_t kBytes>
struct Exact {
  static HWY_INLINE void Move(const std::byte* source, std::byte* target, int64_t, int64_t) {
    MoveFixed<kBytes>(source, target);
  }
};

// From kBytes to twice that, in two moves that overlap.
template <int64_t kBytes>
struct Overlapped {
  static HWY_INLINE void Move(const std::byte* source, std::byte* target, int64_t size,
                              int64_t ahead) {
    if (kBytes >= 16) Prefetch(source, ahead);
    MoveFixed<kBytes>(source, target);
    MoveFixed<kBytes>(source + size - kBytes, target + size - kBytes);
  }
};

struct Lines {
  static HWY_INLINE void Move(const std::byte* source, std::byte* target, int64_t size,
                              int64_t ahead) {
    for (int64_t i = 0; i < size - kLine; i += kLine) {
      Prefetch(source + i, ahead);
      MoveFixed<kLine>(source + i, target + i);
    }
    Prefetch(source + size - 1, ahead);
    MoveFixed<kLine>(source + size - kLine, target + size - kLine);
  }
};

struct Library {
  static HWY_INLINE void Move(const std::byte* source, std::byte* target, int64_t size, int64_t) {
    std::memcpy(target, source, size);
  }
};

template <typename Mover>
void MoveUnits(const UnitRows& rows) {
  const UnitRows r = rows;  // Stores through bytes could otherwise change it.
  for (int64_t row = 0; row < r.rows; ++row) {
    const std::byte* source = r.source + row * r.source_pitch;
    std::byte* target = r.target + row * r.target_pitch;
    Prefetch(source, r.ahead);
#pragma GCC unroll 2
    for (int64_t i = 0; i < r.count; ++i) {
      Mover::Move(source + i * r.source_stride, target + i * r.target_stride, r.unit, r.ahead);
    }
  }
}

template <int64_t kBytes>
void MoveElements(const UnitRows& rows) {
  const UnitRows r = rows;
  if (r.source_stride != 0 || r.target_stride != kBytes) return MoveUnits<Exact<kBytes>>(r);
  for (int64_t row = 0; row < r.rows; ++row) {
    std::array<std::byte, kBytes> value;
    std::memcpy(value.data(), r.source + row * r.source_pitch, kBytes);
    std::byte* target = r.target + row * r.target_pitch;
    for (int64_t i = 0; i < r.count; ++i) std::memcpy(target + i * kBytes, value.data(), kBytes);
  }
}

void CopyUnits(const UnitRows& rows) {
  const int64_t unit = rows.unit;
  if (unit == 1) return MoveElements<1>(rows);
  if (unit == 2) return MoveElements<2>(rows);
  if (unit == 4) return MoveElements<4>(rows);
  if (unit == 8) return MoveElements<8>(rows);
  if (unit == 16) return MoveUnits<Exact<16>>(rows);
  if (unit < 4) return MoveUnits<Overlapped<2>>(rows);
  if (unit < 8) return MoveUnits<Overlapped<4>>(rows);
  if (unit < 16) return MoveUnits<Overlapped<8>>(rows);
  if (unit <= 32) return MoveUnits<Overlapped<16>>(rows);
  if (unit <= 64) return MoveUnits<Overlapped<32>>(rows);
  if (unit < 2048) return MoveUnits<Lines>(rows);
  MoveUnits<Library>(rows);
}

// Fewer bytes than a line.
HWY_INLINE void MovePart(const std::byte* source, std::byte* target, int64_t size) {
  if (size == 0) return;
#if HWY_TARGET <= HWY_AVX3
  const __mmask64 mask = (uint64_t{1} << size) - 1;
  _mm512_mask_storeu_epi8(target, mask, _mm512_maskz_loadu_epi8(mask, source));
#else
  std::memcpy(target, source, size);
#endif
}

void StreamUnits(const UnitRows& rows) {
  const UnitRows r = rows;
  for (int64_t row = 0; row < r.rows; ++row) {
    for (int64_t i = 0; i < r.count; ++i) {
      const std::byte* source = r.source + row * r.source_pitch + i * r.source_stride;
      std::byte* target = r.target + row * r.target_pitch + i * r.target_stride;
      const auto past_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(target) % kLine);
      int64_t done = -past_line;
      if (!r.align_begin) {
        done = std::min((kLine - past_line) % kLine, r.unit);
        MovePart(source, target, done);
      }
      for (; done + kLine <= r.unit; done += kLine) {
        if (r.ahead != 0) Prefetch(source + done, r.ahead);
#if HWY_TARGET == HWY_SCALAR
        MoveFixed<kLine>(source + done, target + done);
#else
        for (int64_t at = done; at < done + kLine; at += kVector) {
          hn::Stream(hn::LoadU(Bytes(), As(source + at)), Bytes(), As(target + at));
        }
#endif
      }
      if (!r.align_end) MovePart(source + done, target + done, r.unit - done);
    }
  }
}

void Fence() { hwy::FlushStream(); }

#if HWY_TARGET == HWY_SCALAR

template <typename T>
void Transpose(const TransposeTile& tile) {
  for (int64_t j = 0; j < tile.columns; ++j) {
    MoveUnits<Exact<sizeof(T)>>({.source = tile.source + tile.column_offsets[j],
                                 .target = tile.tile + j * sizeof(T),
                                 .count = tile.rows,
                                 .source_stride = sizeof(T),
                                 .target_stride = tile.pitch,
                                 .ahead = tile.ahead});
  }
}

#else

template <int kBlock, typename V>
HWY_INLINE void StoreBlock(V vector, std::byte* target) {
  const hn::Full128<uint8_t> d;
  const auto bytes = hn::BitCast(hn::Repartition<uint8_t, hn::DFromV<V>>(), vector);
  if constexpr (sizeof(V) == 16) {
    hn::StoreU(bytes, d, As(target));
  } else if constexpr (sizeof(V) == 32) {
    hn::StoreU(kBlock == 0 ? hn::LowerHalf(d, bytes) : hn::UpperHalf(d, bytes), d, As(target));
  } else {
#if HWY_TARGET <= HWY_AVX3
    hn::StoreU(hn::Vec128<uint8_t>{_mm512_maskz_extracti32x4_epi32(0xf, bytes.raw, kBlock)}, d,
               As(target));
#endif
  }
}

// Rows go out in rising order, so that each mends what the one before wrote past its end.
template <int kBlock = 0, typename V, size_t kSide>
HWY_INLINE void StoreRows(const V (&vectors)[kSide], std::byte* target, int64_t pitch) {
#pragma GCC unroll 16
  for (const V& vector : vectors) {
    StoreBlock<kBlock>(vector, target);
    target += pitch;
  }
  if constexpr ((kBlock + 1) * kTransposeBlock < sizeof(V)) {
    StoreRows<kBlock + 1>(vectors, target, pitch);
  }
}

// Transposes squares of 16 bytes a side, one in each 16-byte block of the vectors. At the edges it
// steps back over what it has done.
template <typename T, int64_t kBytes>
void TransposeWith(const TransposeTile& arguments) {
  constexpr int64_t kSide = kTransposeBlock / sizeof(T);
  constexpr int64_t kRows = kBytes / sizeof(T);
  const hn::FixedTag<T, kRows> d;
  const hn::FixedTag<uint8_t, kBytes> bytes;
  const TransposeTile t = arguments;
  for (int64_t next_column = 0; next_column < t.columns; next_column += kSide) {
    const int64_t column = std::max<int64_t>(std::min(next_column, t.columns - kSide), 0);
    std::array<const std::byte*, kSide> sources;
    for (int64_t k = 0; k < kSide; ++k) {
      sources[k] = t.source + t.column_offsets[std::min(column + k, t.columns - 1)];
    }
    for (int64_t next_row = 0; next_row < t.rows; next_row += kRows) {
      const int64_t row = std::max<int64_t>(std::min(next_row, t.rows - kRows), 0);
      // Not std::array, whose members are compiled for another target than NEON's vectors.
      hn::Vec<decltype(d)> vectors[kSide];
#pragma GCC unroll 16
      for (int64_t k = 0; k < kSide; ++k) {
        Prefetch(sources[k] + row * sizeof(T), t.ahead);
        vectors[k] = hn::BitCast(d, hn::LoadU(bytes, As(sources[k] + row * sizeof(T))));
      }
#pragma GCC unroll 4
      for (int64_t round = 1; round < kSide; round *= 2) {
        hn::Vec<decltype(d)> before[kSide];
#pragma GCC unroll 16
        for (int64_t k = 0; k < kSide; ++k) before[k] = vectors[k];
#pragma GCC unroll 8
        for (int64_t k = 0; k < kSide / 2; ++k) {
          vectors[2 * k] = hn::InterleaveLower(d, before[k], before[k + kSide / 2]);
          vectors[2 * k + 1] = hn::InterleaveUpper(d, before[k], before[k + kSide / 2]);
        }
      }
      StoreRows(vectors, t.tile + row * t.pitch + column * sizeof(T), t.pitch);
    }
  }
}

template <typename T, int64_t kBytes = kVector>
void Transpose(const TransposeTile& tile) {
  if constexpr (kBytes > kTransposeBlock) {
    if (tile.rows * int64_t{sizeof(T)} < kBytes) return Transpose<T, kBytes / 2>(tile);
  }
  TransposeWith<T, kBytes>(tile);
}

template <int kTerms>
struct Shuffle16 {
  static void Run(const ShufflePattern::Term* terms, const std::byte* source, int64_t source_step,
                  std::byte* target, int64_t target_step, int64_t periods, int64_t ahead) {
    const hn::Full128<uint8_t> d;
    hn::Vec128<uint8_t> indices[kTerms];
    std::array<int64_t, kTerms> source_offsets;
    for (int k = 0; k < kTerms; ++k) {
      indices[k] = hn::LoadU(d, terms[k].indices.data());
      source_offsets[k] = terms[k].source_offset;
    }
    for (int64_t i = 0; i < periods; ++i) {
      const std::byte* period = source + i * source_step;
      Prefetch(period + source_offsets[0], ahead);
      auto block = hn::Zero(d);
      for (int k = 0; k < kTerms; ++k) {
        block = hn::Or(block, hn::TableLookupBytesOr0(hn::LoadU(d, As(period + source_offsets[k])),
                                                      indices[k]));
      }
      hn::StoreU(block, d, As(target + i * target_step));
    }
  }
};

#if HWY_TARGET <= HWY_AVX3
// AVX-512 VBMI, which is asked for at run time because the first AVX-512 CPUs lack it.
template <int kTerms>
struct Shuffle64 {
  [[gnu::target(HWY_TARGET_STR ",avx512vbmi")]] static void Run(
      const ShufflePattern::Term* terms, const std::byte* source, int64_t source_step,
      std::byte* target, int64_t target_step, int64_t periods, int64_t ahead) {
    struct Loaded {
      __m512i indices;
      __mmask64 mask;
      int64_t source_offset;
    };
    std::array<Loaded, kTerms> loaded;
    for (int k = 0; k < kTerms; ++k) {
      const __m512i indices = _mm512_loadu_si512(terms[k].indices.data());
      loaded[k] = {indices, ~_mm512_movepi8_mask(indices), terms[k].source_offset};
    }
    for (int64_t i = 0; i < periods; ++i) {
      __m512i block = _mm512_setzero_si512();
      for (const Loaded& term : loaded) {
        const std::byte* segment = source + i * source_step + term.source_offset;
        Prefetch(segment, ahead);
        block = _mm512_mask_permutexvar_epi8(block, term.mask, term.indices,
                                             _mm512_loadu_si512(segment));
      }
      _mm512_storeu_si512(target + i * target_step, block);
    }
  }
};
#endif

template <template <int> typename Kernel>
void Shuffle(const ShufflePattern& pattern, const std::byte* source, std::byte* target,
             int64_t periods, int64_t ahead) {
  static constexpr std::array kByTerms = {Kernel<1>::Run, Kernel<2>::Run, Kernel<3>::Run,
                                          Kernel<4>::Run, Kernel<5>::Run, Kernel<6>::Run,
                                          Kernel<7>::Run, Kernel<8>::Run};
  static_assert(kByTerms.size() == ShufflePattern::kMaxTerms);
  const int64_t block_bytes = pattern.block_bytes;
  for (int block = 0; block < pattern.blocks; ++block) {
    kByTerms[pattern.terms - 1](pattern.block_terms[block].data(), source, pattern.source_step,
                                target + block * block_bytes, pattern.blocks * block_bytes, periods,
                                ahead);
  }
}

#endif

CopyKernels MakeKernels() {
  CopyKernels kernels = {.copy_units = CopyUnits,
                         .stream_units = StreamUnits,
                         .fence = Fence,
                         .transpose = {Transpose<uint8_t>, Transpose<uint16_t>, Transpose<uint32_t>,
                                       Transpose<uint64_t>}};
#if HWY_TARGET != HWY_SCALAR
  kernels.shuffle16 = Shuffle<Shuffle16>;
#endif
#if HWY_TARGET <= HWY_AVX3
  if (__builtin_cpu_supports("avx512vbmi")) kernels.shuffle64 = Shuffle<Shuffle64>;
#endif
  return kernels;
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const CopyKernels& CopyKernels::Compiled<kCompiledIsa>() {
  static const CopyKernels kKernels = HWY_NAMESPACE::MakeKernels();
  return kKernels;
}

}  // namespace cuboid
