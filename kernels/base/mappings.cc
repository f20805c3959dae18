#include "kernels/base/mappings.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "kernels/base/shape.h"

namespace cuboid {
namespace {

constexpr int64_t kPage = int64_t{64} << 10;  // A multiple of every supported page size.
constexpr int64_t kHugePage = int64_t{2} << 20;

struct Registry {
  std::mutex mutex;
  std::map<std::byte*, int64_t> sizes;
};

// It is never destroyed, because static objects may hold blocks.
Registry& Mappings() {
  static auto* const registry = new Registry();
  return *registry;
}

}  // namespace

std::byte* Map(int64_t size) {
  size = RoundUp(size, kPage);
  void* mapped =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(mapped) % kHugePage);
  std::byte* data = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + size, kHugePage - lead);
  madvise(data, size, MADV_HUGEPAGE);
  Registry& all = Mappings();
  const std::scoped_lock lock(all.mutex);
  all.sizes[data] = size;
  return data;
}

void Unmap(std::byte* data, int64_t size) {
  {
    Registry& all = Mappings();
    const std::scoped_lock lock(all.mutex);
    all.sizes.erase(data);
  }
  munmap(data, RoundUp(size, kPage));
}

int64_t UntouchedMappedBytes() {
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t pages = 0;
  std::vector<unsigned char> present;
  Registry& all = Mappings();
  const std::scoped_lock lock(all.mutex);
  for (const auto& [data, size] : all.sizes) {
    present.resize(size / page);
    if (mincore(data, size, present.data()) != 0) continue;
    pages += std::count_if(present.begin(), present.end(), [](int bits) { return bits % 2 == 0; });
  }
  return pages * page;
}

}  // namespace cuboid
