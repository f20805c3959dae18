#include "server/models/request_key.h"

#include <algorithm>
#include <span>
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

}  // namespace

std::string RequestKey(const void* model, const std::vector<RequestInput>& inputs,
                       const Parameters& parameters, const std::vector<std::string>& outputs) {
  KeyWriter key;
  key.Add(reinterpret_cast<uintptr_t>(model));
  key.Add(inputs.size());
  for (const RequestInput& input : inputs) {
    key.Add(input.name);
    key.Add(input.spec.type);
    key.Add(input.spec.shape);
  }
  key.Add(outputs.size());
  for (const std::string& name : outputs) key.Add(name);
  for (const auto& [name, value] : parameters) {
    if (IsReservedParameter(name)) continue;
    key.Add(name);
    key.Add(value.index());
    std::visit([&key](const auto& held) { key.Add(held); }, value);
  }
  return key.Take();
}

std::string PlanKey(const Model& model, const PlanRequest& request) {
  KeyWriter key;
  key.Add(RequestKey(&model, request.inputs, request.parameters, request.outputs));
  const std::vector<std::string> deciding = model.ShapeDecidingInputs();
  for (const RequestInput& input : request.inputs) {
    const bool by_value = input.data != nullptr &&
                          std::find(deciding.begin(), deciding.end(), input.name) != deciding.end();
    key.Add(std::span(input.data, by_value ? input.spec.bytes() : 0));
  }
  key.Add(request.options.transfer);
  key.Add(request.options.threads);
  key.Add(request.options.memory_budget);
  return key.Take();
}

}  // namespace cuboid
