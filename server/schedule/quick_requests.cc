#include "server/schedule/quick_requests.h"

#include <chrono>
#include <functional>
#include <string_view>
#include <type_traits>
#include <variant>

namespace cuboid::server {
namespace {

constexpr int64_t kMaxMessageBytes = 4096;
constexpr auto kMaxTime = std::chrono::microseconds(100);

template <typename T>
void Mix(size_t& hash, const T& value) {
  if constexpr (std::is_same_v<T, Shape>) {
    Mix(hash, std::string_view(reinterpret_cast<const char*>(value.data()),
                               value.size() * sizeof(int64_t)));
  } else {
    hash = (hash ^ std::hash<T>()(value)) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
}

}  // namespace

size_t QuickRequests::KeyOf(const JobRequest& request) {
  // A network is left out because planning it again, once the cache forgets it, can take long.
  if (request.message_bytes > kMaxMessageBytes ||
      request.model->description().platform != "builtin") {
    return 0;
  }
  size_t hash = 0;
  Mix(hash, request.model);
  for (const JobInput& input : request.inputs) {
    if (!input.unpack) return 0;
    Mix(hash, input.name);
    Mix(hash, input.spec.type);
    Mix(hash, input.spec.shape);
  }
  for (const auto& [name, value] : request.parameters) {
    Mix(hash, name);
    std::visit([&hash](const auto& held) { Mix(hash, held); }, value);
  }
  return hash;
}

void QuickRequests::Observe(size_t key, const JobResult& result) {
  if (key == 0) return;
  const bool quick = result.whole.memory && result.times.unpack + result.times.compute <= kMaxTime;
  keys_[key % keys_.size()] = quick ? key : 0;
}

}  // namespace cuboid::server
