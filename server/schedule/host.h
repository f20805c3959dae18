// What the machine, or the container around the process, lets it use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace cuboid::server {

// The CPUs in the affinity mask, or the cgroup's quota if that is less. A quota is rounded down,
// because a team that is throttled waits at every barrier. `root` holds proc/ and sys/.
int AvailableCpus(const std::filesystem::path& root = "/");

// The machine's memory, or the cgroup's limit if that is less.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

// The memory that this process has in RAM now.
int64_t ResidentBytes();

}  // namespace cuboid::server
