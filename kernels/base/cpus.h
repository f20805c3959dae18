// Which CPUs a thread runs on.
#pragma once

#include <sched.h>
#include <sys/types.h>

#include <chrono>
#include <ctime>
#include <filesystem>
#include <vector>

namespace cuboid {

// The operating system's numbers for some CPUs.
using CpuList = std::vector<int>;

// Names a thread of this process to the others. Once that has ended, nothing here has an effect.
class ThreadHandle {
 public:
  static ThreadHandle Current();

  // It stands still while the thread has no CPU.
  std::chrono::nanoseconds CpuTime() const;
  // Puts it on one of `cpus` where it may run, and leaves it as free to move on as it was.
  void MoveTo(const CpuList& cpus) const;

 private:
  friend class CpuBinding;

  pid_t id_ = 0;
  clockid_t clock_ = 0;
};

// While it lives, the calling thread keeps to those of `cpus` that it may use, if there are any.
class CpuBinding {
 public:
  explicit CpuBinding(const CpuList& cpus);
  CpuBinding(const CpuBinding&) = delete;
  CpuBinding& operator=(const CpuBinding&) = delete;
  ~CpuBinding();

 private:
  cpu_set_t before_ = {};
  bool is_bound_ = false;
};

// The CPUs that the calling thread may use.
CpuList AllowedCpus();

// `allowed`, divided among the NUMA nodes that `folder` describes. Empty unless that gives two or
// more equal parts, since only then can each node take an equal share of the work.
std::vector<CpuList> NumaNodes(const CpuList& allowed, const std::filesystem::path& folder);
// The same for this process, as it was when first asked.
const std::vector<CpuList>& HostNumaNodes();

}  // namespace cuboid
