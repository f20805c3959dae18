#include "server/rpc/http/json_splitter.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "server/rpc/http/rope_builder.h"

namespace cuboid::server {
namespace {

constexpr int64_t kSplitStepBytes = int64_t{64} << 10;
constexpr size_t kMaxJsonDepth = 16;

}  // namespace

bool JsonSplitter::Step() {
  if (position_ == text_.size()) return true;
  for (const char letter : TextAt(text_, position_, kSplitStepBytes)) {
    Read(letter);
    ++position_;
  }
  Require(std::ssize(remainder_) <= kMaxEnvelopeBytes, "a request may hold at most ",
          kMaxEnvelopeBytes, " bytes of JSON besides its tensors' data");
  return position_ == text_.size();
}

void JsonSplitter::Read(char letter) {
  const bool was_in_array = array_depth_ > 0;
  if (in_string_) {
    in_string_ = escaped_ || letter != '"';
    escaped_ = !escaped_ && letter == '\\';
  } else if (letter == '"') {
    in_string_ = true;
  } else if (letter == '[' && (was_in_array || open_brackets_ == "{[{")) {
    if (array_depth_++ == 0) array_begin_ = position_;
    return;
  } else if (was_in_array) {
    if (letter != ']' || --array_depth_ > 0) return;
    remainder_ += '[' + std::to_string(arrays_.size()) + ']';
    arrays_.push_back(text_.Part(array_begin_, position_ + 1 - array_begin_));
  } else if (letter == '[' || letter == '{') {
    open_brackets_ += letter;
    Require(open_brackets_.size() <= kMaxJsonDepth, "the JSON is nested more than ", kMaxJsonDepth,
            " deep");
  } else if ((letter == ']' || letter == '}') && !open_brackets_.empty()) {
    open_brackets_.pop_back();
  } else {
    // The library would take it for the end, and ignore what follows.
    Require(letter != '\0', "the body is not valid JSON. If binary data follows the JSON, give ",
            "the JSON's length in the header Inference-Header-Content-Length");
  }
  if (!was_in_array) remainder_ += letter;
}

Json JsonSplitter::Remainder() const {
  Require(array_depth_ == 0, "the body is not valid JSON: it ends inside an array");
  try {
    return Json::parse(remainder_);
  } catch (const Json::exception& error) {
    // What comes before has a position in the remainder, which would mislead.
    const std::string_view reason = error.what();
    const size_t colon = reason.find(": ");
    Fail(StatusCode::kInvalidArgument, "the body is not valid JSON: ",
         reason.substr(colon == std::string_view::npos ? 0 : colon + 2));
  }
}

const Json* Member(const Json& object, const char* key, Json::value_t type,
                   std::string_view owner) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) return nullptr;
  if (found->type() == type) return &*found;
  Fail(StatusCode::kInvalidArgument, "'", key, "' of ", owner, " must be a JSON ",
       Json(type).type_name(),
       type == Json::value_t::number_unsigned ? " without a sign or a fraction" : "");
}

void RequireObject(const Json& value, std::initializer_list<std::string_view> keys,
                   std::string_view owner) {
  Require(value.is_object(), owner, " must be a JSON object");
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (std::find(keys.begin(), keys.end(), member.key()) != keys.end()) continue;
    Fail(StatusCode::kInvalidArgument, owner, " has the member '", member.key(),
         "', and may have only ", std::vector(keys));
  }
}

}  // namespace cuboid::server
