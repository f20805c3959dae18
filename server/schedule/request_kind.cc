#include "server/schedule/request_kind.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

namespace cuboid::server {
namespace {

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

size_t HashWithoutShapeOf(const JobInput* left_out, const JobRequest& request) {
  size_t hash = 0;
  Mix(hash, request.model);
  for (const JobInput& input : request.inputs) {
    Mix(hash, input.name);
    Mix(hash, input.spec.type);
    if (&input != left_out) Mix(hash, input.spec.shape);
  }
  for (const auto& [name, value] : request.parameters) {
    Mix(hash, name);
    std::visit([&hash](const auto& held) { Mix(hash, held); }, value);
  }
  for (const std::string& name : request.outputs) Mix(hash, name);
  return hash;
}

}  // namespace

size_t ExactKindOf(const JobRequest& request) { return HashWithoutShapeOf(nullptr, request); }

Demand DemandOf(const JobRequest& request) {
  if (request.inputs.empty()) return {ExactKindOf(request), 1, request.deadline};
  // A filter can be larger than the volume that it is applied to.
  const JobInput& volume = *std::ranges::max_element(request.inputs, {}, [](const JobInput& input) {
    return std::pair(input.name == "input", input.spec.elements());
  });
  const double size = std::max(static_cast<double>(volume.spec.elements()), 1.0);
  size_t kind = HashWithoutShapeOf(&volume, request);
  Mix(kind, std::ilogb(size));
  return {kind, size, request.deadline};
}

}  // namespace cuboid::server
