#include "kernels/base/teams.h"

#include <omp.h>

#include <algorithm>
#include <deque>
#include <exception>
#include <optional>

#include "kernels/base/crew.h"
#include "kernels/base/loop.h"

namespace cuboid {
namespace {

// No exception may leave a parallel region or a task.
std::exception_ptr Lead(Crew& crew, const std::function<void()>& body) {
  try {
    const Crew::Leadership leadership(crew);
    body();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

// Each group is a crew, whose leader is the first thread to come.
class Groups {
 public:
  Groups(const Team& each, std::span<const CpuList* const> cpus,
         const std::function<void(int, const Team&)>& body)
      : each_(each), cpus_(cpus), body_(body) {
    for (size_t i = 0; i < cpus.size(); ++i) groups_.emplace_back(each.threads);
  }

  // A thread goes to the same group each time, and then takes on any to which nobody has come.
  void Attend(int thread) {
    const int own = thread / each_.threads;
    Join(own, groups_[own].arrivals++);
    for (int index = 0; index < std::ssize(groups_); ++index) {
      int nobody = 0;
      if (groups_[index].arrivals.compare_exchange_strong(nobody, 1)) Join(index, 0);
    }
  }

  void RethrowFailure() const {
    for (const Group& group : groups_) {
      if (group.failure) std::rethrow_exception(group.failure);
    }
  }

 private:
  struct Group {
    explicit Group(int threads) : crew(threads) {}

    Crew crew;
    std::atomic<int> arrivals = 0;
    std::exception_ptr failure;
  };

  void Join(int index, int arrival) {
    if (arrival >= each_.threads) return;
    Group& group = groups_[index];
    std::optional<CpuBinding> binding;
    if (cpus_[index] != nullptr) binding.emplace(*cpus_[index]);
    if (arrival == 0) {
      group.failure = Lead(group.crew, [&] { body_(index, each_); });
    } else {
      group.crew.Help(arrival);
    }
  }

  const Team each_;
  const std::span<const CpuList* const> cpus_;
  const std::function<void(int, const Team&)>& body_;
  std::deque<Group> groups_;
};

}  // namespace

void HoldTeam(int threads, const std::function<void()>& body) {
  if (threads == 1 || Crew::Led() != nullptr) {
    body();
    return;
  }
  Crew crew(threads);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  if (const int thread = omp_get_thread_num(); thread == 0) {
    failure = Lead(crew, body);
  } else {
    crew.Help(thread);
  }
  if (failure) std::rethrow_exception(failure);
}

void RunInGroups(const Team& team, int threads, std::span<const CpuList* const> cpus,
                 const std::function<void(int group, const Team&)>& body) {
  const int count = static_cast<int>(cpus.size());
  const Team each = {std::clamp(team.threads / count, 1, threads), team.cancelled};
  const Team all = {std::min(each.threads * count, team.threads), team.cancelled};
  Groups groups(each, cpus, body);
  Groups* const closure = &groups;
  const auto attend = [](const void* pointer, int64_t /*task*/, int thread) {
    (*static_cast<Groups* const*>(pointer))->Attend(thread);
  };
  Loop loop(all, all.threads, attend, &closure, Loop::Kind::kGroups);
  HoldTeam(team.threads, [&] {
    if (Crew* const crew = Crew::Led()) {
      crew->Run(loop);
    } else {
      loop.RunTasks(0);
    }
  });
  groups.RethrowFailure();
  team.CheckCancelled();
}

}  // namespace cuboid
