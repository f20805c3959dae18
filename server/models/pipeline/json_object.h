// Reads pipeline.json strictly. Every refusal is INVALID_ARGUMENT, and names the key and its value.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/base/shape.h"

namespace cuboid::pipeline {

using Json = nlohmann::json;

// Refuses a key that appears twice in one object, since one of the two would be ignored.
Json ParseJson(const std::string& text);

// Remembers which keys were asked for, so that the others can be refused. Each getter returns
// nothing if the key is absent.
class JsonObject {
 public:
  // `json` must outlive it.
  explicit JsonObject(const Json& json);

  const Json* Find(const std::string& key);
  // Throws if the key is absent. Returns this object, for the getter.
  JsonObject& Needing(const std::string& key);

  std::optional<bool> Flag(const std::string& key);
  std::optional<double> Number(const std::string& key);
  std::optional<std::string> Text(const std::string& key);
  // `allowed` includes its end.
  std::optional<int64_t> Integer(const std::string& key, Range allowed);
  std::optional<Shape> Integers(const std::string& key, Range allowed);
  std::optional<std::vector<double>> Numbers(const std::string& key);
  std::optional<std::vector<std::string>> Texts(const std::string& key);
  // The entries of a list that is not empty.
  const Json* List(const std::string& key);

  template <typename T>
  std::optional<T> Choice(const std::string& key,
                          std::initializer_list<std::pair<std::string_view, T>> choices) {
    const std::optional<std::string> word = Text(key);
    if (!word) return std::nullopt;
    std::string words;
    for (const auto& [choice, value] : choices) {
      if (choice == *word) return value;
      words.append(words.empty() ? "" : ", ").append(choice);
    }
    Refuse(key, "one of " + words);
  }

  // Throws "'KEY' is VALUE, but must be RULE".
  [[noreturn]] void Refuse(const std::string& key, std::string_view rule) const;
  void RefuseOtherKeys() const;

 private:
  const Json& json_;
  std::set<std::string> known_;
};

}  // namespace cuboid::pipeline
