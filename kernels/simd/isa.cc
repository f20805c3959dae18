#include "kernels/simd/isa.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "kernels/base/status.h"

namespace cuboid {
namespace {

// Some CPUs and emulators report no cache sizes.
int64_t CacheBytes(int level, int64_t usual) {
  const int64_t bytes = sysconf(level);
  return bytes > 0 ? bytes : usual;
}

bool IsIntel() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

bool HasVnni() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

}  // namespace

std::string_view Name(Isa isa) {
  constexpr std::array<std::string_view, 5> kNames = {"portable", "sse4", "avx2", "avx512", "neon"};
  return kNames[static_cast<size_t>(isa)];
}

std::vector<Isa> SupportedIsas() {
  std::vector<Isa> isas = {Isa::kPortable};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("sse4.2")) return isas;
  isas.push_back(Isa::kSse4);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return isas;
  }
  isas.push_back(Isa::kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    isas.push_back(Isa::kAvx512);
  }
#elif defined(__aarch64__)
  isas.push_back(Isa::kNeon);
#endif
  return isas;
}

Isa ParseIsa(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Isa isa : SupportedIsas()) {
    names.push_back(Name(isa));
    if (std::equal(name.begin(), name.end(), names.back().begin(), names.back().end(),
                   [](unsigned char a, char b) { return std::tolower(a) == b; })) {
      return isa;
    }
  }
  Fail(StatusCode::kInvalidArgument, "the instruction set '", name,
       "' is not one that this CPU runs: ", names);
}

Machine Machine::Host() { return Host(SupportedIsas().back()); }

Machine Machine::Host(Isa isa) {
  // Asked once, because the question traps to the hypervisor.
  static const Machine kCaches = {
      .l1_bytes = CacheBytes(_SC_LEVEL1_DCACHE_SIZE, Machine{}.l1_bytes),
      .l2_bytes = CacheBytes(_SC_LEVEL2_CACHE_SIZE, Machine{}.l2_bytes),
      // A large L3 is shared with other tenants, or split among dies.
      .l3_bytes =
          std::min(CacheBytes(_SC_LEVEL3_CACHE_SIZE, Machine{}.l3_bytes), Machine{}.l3_bytes)};
  Machine machine = kCaches;
  machine.isa = isa;
  machine.has_few_line_buffers = IsIntel();
  machine.has_int16_products = isa == Isa::kAvx2 || (isa == Isa::kAvx512 && HasVnni());
  return machine;
}

}  // namespace cuboid
