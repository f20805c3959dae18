// The plans of all models, so that a repeated request is planned once.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "server/models/model.h"

namespace cuboid {

// Thread-safe. It forgets the least recently used plans first.
class PlanCache {
 public:
  PlanCache(int64_t max_bytes, int64_t max_entries)
      : max_bytes_(max_bytes), max_entries_(max_entries) {}

  // The plan that `model` made for an equal request, or else a new one. Requests are equal if
  // their inputs' names and specs, the values of the inputs that decide shapes, their parameters,
  // their outputs and their options are.
  PlanPtr Get(const Model& model, const PlanRequest& request, const Team& team);

  // Must be called before a model that Get has seen is destroyed.
  void Forget(const Model& model);

  int64_t bytes() const { return bytes_; }

 private:
  struct Entry {
    const Model* model;
    std::string key;
    PlanPtr plan;
    int64_t bytes;
  };
  using Entries = std::list<Entry>;

  // Moves the entry to `dropped`, for the caller to free outside the lock.
  void DropLocked(Entries::iterator entry, Entries& dropped);

  int64_t max_bytes_;
  int64_t max_entries_;
  std::mutex mutex_;
  std::atomic<int64_t> bytes_ = 0;
  Entries entries_;  // Most recently used first.
  std::unordered_map<std::string_view, Entries::iterator> by_key_;
};

}  // namespace cuboid
