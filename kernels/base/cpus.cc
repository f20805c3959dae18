#include "kernels/base/cpus.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <string>

namespace cuboid {
namespace {

// Whoever changes a thread's affinity mask holds this, so that none restores another's change.
std::mutex& MaskMutex(pid_t thread) {
  static std::array<std::mutex, 256> mutexes;
  return mutexes[thread % mutexes.size()];
}

// Returns whether it has narrowed the mask, which it then leaves in `before`.
bool NarrowMask(pid_t thread, const CpuList& cpus, cpu_set_t& before) {
  if (cpus.empty() || sched_getaffinity(thread, sizeof before, &before) != 0) return false;
  cpu_set_t mask = {};
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  CPU_AND(&mask, &mask, &before);
  return sched_setaffinity(thread, sizeof mask, &mask) == 0;
}

}  // namespace

ThreadHandle ThreadHandle::Current() {
  ThreadHandle handle;
  handle.id_ = gettid();
  pthread_getcpuclockid(pthread_self(), &handle.clock_);
  return handle;
}

std::chrono::nanoseconds ThreadHandle::CpuTime() const {
  timespec time = {};
  clock_gettime(clock_, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void ThreadHandle::MoveTo(const CpuList& cpus) const {
  const std::unique_lock lock(MaskMutex(id_), std::try_to_lock);
  cpu_set_t before;
  if (lock && NarrowMask(id_, cpus, before)) sched_setaffinity(id_, sizeof before, &before);
}

CpuBinding::CpuBinding(const CpuList& cpus) {
  const std::scoped_lock lock(MaskMutex(gettid()));
  is_bound_ = NarrowMask(0, cpus, before_);
}

CpuBinding::~CpuBinding() {
  if (!is_bound_) return;
  const std::scoped_lock lock(MaskMutex(gettid()));
  sched_setaffinity(0, sizeof before_, &before_);
}

CpuList AllowedCpus() {
  cpu_set_t mask = {};
  sched_getaffinity(0, sizeof mask, &mask);
  CpuList cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<CpuList> NumaNodes(const CpuList& allowed, const std::filesystem::path& folder) {
  // Each CPU's folder holds a link that is named after its node.
  std::map<std::string, CpuList> by_name;
  for (const int cpu : allowed) {
    std::error_code missing;
    for (const auto& entry :
         std::filesystem::directory_iterator(folder / ("cpu" + std::to_string(cpu)), missing)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("node")) by_name[name].push_back(cpu);
    }
  }
  std::vector<CpuList> nodes;
  for (const auto& [name, cpus] : by_name) {
    if (by_name.size() == 1 || cpus.size() * by_name.size() != allowed.size()) return {};
    nodes.push_back(cpus);
  }
  return nodes;
}

const std::vector<CpuList>& HostNumaNodes() {
  static const std::vector<CpuList> kNodes = NumaNodes(AllowedCpus(), "/sys/devices/system/cpu");
  return kNodes;
}

}  // namespace cuboid
