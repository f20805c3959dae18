// Instruction sets, and the run-time choice among the kernels compiled for them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace cuboid {

enum class Isa { kPortable, kSse4, kAvx2, kAvx512, kNeon };

std::string_view Name(Isa isa);

// What this CPU can run, from the slowest to the fastest.
std::vector<Isa> SupportedIsas();

// Takes a name in any letter case. Throws INVALID_ARGUMENT unless this CPU supports it.
Isa ParseIsa(std::string_view name);

// What a plan is made for. The number of threads is no part of it, because it must not change
// any result.
struct Machine {
  Isa isa = Isa::kPortable;
  int64_t l1_bytes = int64_t{32} << 10;
  int64_t l2_bytes = int64_t{1} << 20;
  int64_t l3_bytes = int64_t{32} << 20;
  // Intel's cores share a dozen buffers among misses, prefetch instructions and streaming stores.
  // Only the hardware's own prefetcher, which needs long runs, gets past that.
  bool has_few_line_buffers = false;
  // Whether it has Int16Kernels, and they outrun FP32: AVX2, or AVX-512 with VNNI.
  bool has_int16_products = false;

  static Machine Host();
  static Machine Host(Isa isa);
};

// Table is a struct of function pointers with a member
//   template <Isa> static const Table& Compiled();
// that its *_kernels.cc file specialises for kCompiledIsa.
template <typename Table>
const Table& KernelsFor(Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::kAvx512) return Table::template Compiled<Isa::kAvx512>();
  if (isa == Isa::kAvx2) return Table::template Compiled<Isa::kAvx2>();
  if (isa == Isa::kSse4) return Table::template Compiled<Isa::kSse4>();
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return Table::template Compiled<Isa::kNeon>();
#endif
  return Table::template Compiled<Isa::kPortable>();
}

}  // namespace cuboid
