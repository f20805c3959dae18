// Reads a request's parameters as users write them: typed or as text, in any letter case, with
// spaces or brackets in a list. Every refusal is INVALID_ARGUMENT and names parameter and value.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/ops/description.h"
#include "kernels/ops/stencil/geometry.h"
#include "server/models/model.h"

namespace cuboid {

// Triton's own parameters, which are accepted and change no result.
bool IsReservedParameter(std::string_view name);

// Each getter returns nothing if the request lacks the parameter.
class ParameterReader {
 public:
  // Throws unless every parameter is reserved or among `known`, which are in lower case.
  // `parameters` must outlive the reader.
  ParameterReader(const Parameters& parameters, std::string_view model,
                  const std::vector<std::string_view>& known);

  bool Has(std::string_view name) const { return Find(name) != nullptr; }

  std::optional<bool> Flag(std::string_view name) const;
  std::optional<int64_t> Integer(std::string_view name) const;
  std::optional<double> Number(std::string_view name) const;
  // Keeps every digit of a 64-bit integer. A flag counts as 0 or 1.
  std::optional<std::variant<int64_t, uint64_t, double>> ExactNumber(std::string_view name) const;
  std::optional<Shape> Integers(std::string_view name) const;
  // Three integers, or one that stands for all three.
  std::optional<Axes3> ThreeAxes(std::string_view name) const;
  // The value as text, in lower case and without the spaces around it.
  std::optional<std::string> Word(std::string_view name) const;

  template <typename T>
  std::optional<T> Choice(std::string_view name,
                          std::initializer_list<std::pair<std::string_view, T>> choices) const {
    const std::optional<std::string> word = Word(name);
    if (!word) return std::nullopt;
    std::vector<std::string_view> words;
    for (const auto& [choice, value] : choices) {
      if (choice == *word) return value;
      words.push_back(choice);
    }
    RefuseChoice(name, words);
  }

  // Throws "the parameter NAME is 'VALUE', but must be RULE", or that it is missing.
  [[noreturn]] void Refuse(std::string_view name, std::string_view rule) const;

 private:
  const ParameterValue* Find(std::string_view name) const;
  [[noreturn]] void RefuseChoice(std::string_view name,
                                 const std::vector<std::string_view>& words) const;

  std::map<std::string, const ParameterValue*, std::less<>> values_;
};

// The parameter `precision`.
Precision ReadPrecision(const ParameterReader& parameters);

}  // namespace cuboid
