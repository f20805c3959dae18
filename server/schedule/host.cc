#include "server/schedule/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace cuboid::server {
namespace {

namespace fs = std::filesystem;

bool ListHas(const std::string& commas, const std::string& item) {
  return ("," + commas + ",").find("," + item + ",") != std::string::npos;
}

// This process's cgroup in the hierarchy that has `controller`; version 2's has no name.
fs::path OwnCgroup(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (getline(getline(getline(file, id, ':'), controllers, ':'), path)) {
    if (ListHas(controllers, controller)) return path;
  }
  return {};
}

// The folders of this process's cgroup and of its visible ancestors, whose limits all apply, in
// both versions of cgroups.
std::vector<fs::path> CgroupFolders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; getline(mounts, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string mounted;
    std::string mount_point;
    std::string type;
    std::string options;
    fields >> skipped >> skipped >> skipped >> mounted >> mount_point;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    const bool version2 = type == "cgroup2";
    if (!version2 && (type != "cgroup" || !ListHas(options, controller))) continue;
    folders.push_back(root / fs::path(mount_point).relative_path());
    const fs::path own = OwnCgroup(root, version2 ? "" : controller);
    for (const fs::path& part : own.lexically_relative(mounted)) {
      if (part == "..") break;
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

// The file's first two numbers. Each is 0 where there is none, as for the word "max".
std::array<int64_t, 2> ReadNumbers(const fs::path& file) {
  std::array<int64_t, 2> numbers = {};
  std::ifstream(file) >> numbers[0] >> numbers[1];
  return numbers;
}

}  // namespace

int AvailableCpus(const fs::path& root) {
  std::array<cpu_set_t, 16> mask = {};
  sched_getaffinity(0, sizeof mask, mask.data());
  int64_t cpus = CPU_COUNT_S(sizeof mask, mask.data());
  const auto apply = [&cpus](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cpus = std::min(cpus, quota / period);
  };
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    const auto [quota, period] = ReadNumbers(folder / "cpu.max");
    apply(quota, period);
    apply(ReadNumbers(folder / "cpu.cfs_quota_us")[0],
          ReadNumbers(folder / "cpu.cfs_period_us")[0]);
  }
  return static_cast<int>(std::max<int64_t>(cpus, 1));
}

int64_t AvailableMemory(const fs::path& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto apply = [&bytes](int64_t limit) {
    if (limit > 0) bytes = std::min(bytes, limit);
  };
  for (const fs::path& folder : CgroupFolders(root, "memory")) {
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      apply(ReadNumbers(folder / name)[0]);
    }
    // Version 1 tells here of a limit on an ancestor that the container cannot see.
    std::ifstream statistics(folder / "memory.stat");
    std::string name;
    for (int64_t value = 0; statistics >> name >> value;) {
      if (name == "hierarchical_memory_limit") apply(value);
    }
  }
  return bytes;
}

int64_t ResidentBytes() { return ReadNumbers("/proc/self/statm")[1] * sysconf(_SC_PAGESIZE); }

}  // namespace cuboid::server
