// Lays the stores out in one block: the largest first, each at the lowest offset that is free for
// its whole lifetime.
#include <algorithm>

#include "kernels/graph/program.h"

namespace cuboid {

void PlaceStores(Program& program) {
  struct Entry {
    Store* store;
    int64_t bytes;
  };
  std::vector<Entry> waiting;
  for (Store& store : program.stores) {
    if (store.kind != Store::Kind::kArena) continue;
    waiting.push_back({&store, RoundUp(store.bytes(), kCacheLine)});
  }
  std::stable_sort(waiting.begin(), waiting.end(),
                   [](const Entry& a, const Entry& b) { return a.bytes > b.bytes; });

  std::vector<Entry> placed;  // By offset.
  for (const Entry& entry : waiting) {
    Store& store = *entry.store;
    for (const Entry& other : placed) {
      const Range lifetime = other.store->lifetime;
      if (lifetime.end <= store.lifetime.begin || store.lifetime.end <= lifetime.begin) continue;
      if (store.offset + entry.bytes <= other.store->offset) break;
      store.offset = std::max(store.offset, other.store->offset + other.bytes);
    }
    program.arena_bytes = std::max(program.arena_bytes, CheckedAdd(store.offset, entry.bytes));
    const auto later = std::find_if(placed.begin(), placed.end(), [&](const Entry& other) {
      return other.store->offset > store.offset;
    });
    placed.insert(later, entry);
  }
}

}  // namespace cuboid
