#include "server/models/plan_cache.h"

#include <algorithm>
#include <iterator>
#include <type_traits>
#include <utility>
#include <variant>

#include "server/models/parameters.h"

namespace cuboid {
namespace {

// Every sequence goes in behind its length, so different requests never give the same key.
class KeyWriter {
 public:
  template <typename T>
  void Add(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      key_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      Add(value.size());
      key_.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
    }
  }

  std::string Take() { return std::move(key_); }

 private:
  std::string key_;
};

std::string KeyOf(const Model& model, const PlanRequest& request) {
  KeyWriter key;
  key.Add(reinterpret_cast<uintptr_t>(&model));
  const std::vector<std::string> deciding = model.ShapeDecidingInputs();
  key.Add(request.inputs.size());
  for (const RequestInput& input : request.inputs) {
    key.Add(input.name);
    key.Add(input.spec.type);
    key.Add(input.spec.shape);
    const bool by_value = input.data != nullptr &&
                          std::find(deciding.begin(), deciding.end(), input.name) != deciding.end();
    key.Add(std::span(input.data, by_value ? input.spec.bytes() : 0));
  }
  key.Add(request.outputs.size());
  for (const std::string& name : request.outputs) key.Add(name);
  key.Add(request.options.transfer);
  key.Add(request.options.threads);
  key.Add(request.options.memory_budget);
  for (const auto& [name, value] : request.parameters) {
    if (IsReservedParameter(name)) continue;
    key.Add(name);
    key.Add(value.index());
    std::visit([&key](const auto& held) { key.Add(held); }, value);
  }
  return key.Take();
}

}  // namespace

PlanPtr PlanCache::Get(const Model& model, const PlanRequest& request, const Team& team) {
  std::string key = KeyOf(model, request);
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = by_key_.find(key); found != by_key_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return found->second->plan;
    }
  }

  // Planning holds no lock, so that a slow plan delays nobody else.
  PlanPtr plan = model.PlanFor(request, team);
  const int64_t bytes = plan->info().resident_bytes + std::ssize(key);
  if (bytes > max_bytes_) return plan;

  Entries dropped;
  const std::lock_guard lock(mutex_);
  if (const auto found = by_key_.find(key); found != by_key_.end()) return found->second->plan;
  entries_.push_front({&model, std::move(key), plan, bytes});
  by_key_.emplace(entries_.front().key, entries_.begin());
  bytes_ += bytes;
  while (bytes_ > max_bytes_ || std::ssize(entries_) > max_entries_) {
    DropLocked(std::prev(entries_.end()), dropped);
  }
  return plan;
}

void PlanCache::Forget(const Model& model) {
  Entries dropped;
  const std::lock_guard lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (entry->model == &model) DropLocked(entry, dropped);
  }
}

void PlanCache::DropLocked(Entries::iterator entry, Entries& dropped) {
  by_key_.erase(entry->key);
  bytes_ -= entry->bytes;
  dropped.splice(dropped.end(), entries_, entry);
}

}  // namespace cuboid
