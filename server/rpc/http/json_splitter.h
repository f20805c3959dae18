// Takes a JSON request apart as MessageSplitter does a message: its tensors' arrays stay in the
// body, and the JSON library sees only the small remainder.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/rpc/codec/wire.h"

namespace cuboid::server {

using Json = nlohmann::json;

// All of these throw INVALID_ARGUMENT.
class JsonSplitter {
 public:
  explicit JsonSplitter(Rope text) : text_(std::move(text)) {}

  // Reads up to 64 KiB, and returns whether the text has ended.
  bool Step();

  // Once it has ended: the request, with a stand-in for each array in {"KEY": [{"KEY": HERE}]}.
  Json Remainder() const;
  const Rope& ArrayFor(const Json& stand_in) const { return arrays_.at(stand_in.at(0)); }

 private:
  void Read(char letter);

  Rope text_;
  int64_t position_ = 0;
  std::string remainder_;
  std::string open_brackets_;
  bool in_string_ = false;
  bool escaped_ = false;
  // Of the array that is being cut out. The depth is zero outside one.
  int64_t array_begin_ = 0;
  int64_t array_depth_ = 0;
  std::vector<Rope> arrays_;
};

// Null if the object lacks the member, or has it as null. `owner` names the object in a refusal.
const Json* Member(const Json& object, const char* key, Json::value_t type, std::string_view owner);

// Refuses anything but an object with no other members than these.
void RequireObject(const Json& value, std::initializer_list<std::string_view> keys,
                   std::string_view owner);

}  // namespace cuboid::server
