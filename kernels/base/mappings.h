// Large blocks of memory that come straight from the operating system, and go straight back.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cuboid {

// Returns `size` bytes that start on a huge page, or null.
std::byte* Map(int64_t size);
void Unmap(std::byte* data, int64_t size);

// The part of all such blocks that is not in RAM, because nothing has been written there yet.
int64_t UntouchedMappedBytes();

}  // namespace cuboid
