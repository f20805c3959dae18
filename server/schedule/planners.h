// Threads that make plans. A plan can take seconds, if the model has constants to evaluate, and
// cannot be made in steps, so on a worker it would hold up every other request.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

namespace cuboid::server {

// Thread-safe. A model has at most one thread at a time, so a slow one leaves the other to the
// rest, and the second of two equal requests finds its plan in the cache.
class Planners {
 public:
  using Work = std::function<void()>;

  Planners();
  ~Planners() { Stop(); }

  // Waits for the work that has begun. No more will begin.
  void Stop();

  // Calls `work`, which must not throw, unless its owner has dropped it by its turn.
  void Add(const void* model, std::weak_ptr<const Work> work);

 private:
  struct Entry {
    const void* model;
    std::weak_ptr<const Work> work;
  };

  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> queue_;
  std::set<const void*> busy_models_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace cuboid::server
