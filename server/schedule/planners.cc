#include "server/schedule/planners.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

namespace cuboid::server {
namespace {

// A plan that is being made takes memory that no reservation covers, so they are few.
constexpr int kThreads = 2;

}  // namespace

Planners::Planners() {
  for (int i = 0; i < kThreads; ++i) threads_.emplace_back([this] { Run(); });
}

void Planners::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void Planners::Add(const void* model, std::weak_ptr<const Work> work) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.remove_if([](const Entry& entry) { return entry.work.expired(); });
    queue_.push_back({model, std::move(work)});
  }
  changed_.notify_one();
}

void Planners::Run() {
  pthread_setname_np(pthread_self(), "cuboid-planner");
  const auto is_free = [this](const Entry& entry) { return !busy_models_.contains(entry.model); };
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto next = std::find_if(queue_.begin(), queue_.end(), is_free);
    if (next == queue_.end()) {
      changed_.wait(lock);
      continue;
    }
    const Entry entry = std::move(*next);
    queue_.erase(next);
    busy_models_.insert(entry.model);
    lock.unlock();
    if (const std::shared_ptr<const Work> work = entry.work.lock()) (*work)();
    lock.lock();
    busy_models_.erase(entry.model);
    if (!queue_.empty()) changed_.notify_one();
  }
}

}  // namespace cuboid::server
