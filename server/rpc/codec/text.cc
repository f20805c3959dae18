#include "server/rpc/codec/text.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace cuboid::server {
namespace {

// Most text needs no escapes, and a flood of refusals should not pay for them.
bool IsPlain(std::string_view text) {
  return text.size() <= kMaxTextBytes && std::all_of(text.begin(), text.end(), [](char c) {
           return c >= ' ' && c <= '~' && c != '"' && c != '\\';
         });
}

}  // namespace

std::string Quoted(std::string_view text) {
  if (IsPlain(text)) return '"' + std::string(text) + '"';
  const nlohmann::json value = text.size() <= kMaxTextBytes
                                   ? std::string(text)
                                   : std::string(text.substr(0, kMaxTextBytes)) + "...";
  return value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

std::string Presentable(std::string_view text) {
  if (IsPlain(text)) return std::string(text);
  return nlohmann::json::parse(Quoted(text)).get<std::string>();
}

}  // namespace cuboid::server
