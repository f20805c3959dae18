#include "server/rpc/http/json_elements.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid::server {
namespace {

constexpr int64_t kElementStepBytes = int64_t{64} << 10;
constexpr size_t kMaxNumberLength = 400;

// Calls `action` with a value of the C++ type. For FP16 and BF16 that is their bits.
template <typename Action>
auto WithElementType(DataType type, const Action& action) {
  switch (type) {
    case DataType::kBool:
      return action(bool{});
    case DataType::kUint8:
      return action(uint8_t{});
    case DataType::kUint32:
      return action(uint32_t{});
    case DataType::kUint64:
      return action(uint64_t{});
    case DataType::kInt8:
      return action(int8_t{});
    case DataType::kInt16:
      return action(int16_t{});
    case DataType::kInt32:
      return action(int32_t{});
    case DataType::kInt64:
      return action(int64_t{});
    case DataType::kFp32:
      return action(float{});
    case DataType::kFp64:
      return action(double{});
    default:
      return action(uint16_t{});
  }
}

bool IsHalf(DataType type) { return type == DataType::kFp16 || type == DataType::kBf16; }

template <typename T>
std::optional<T> ParseExactly(std::string_view word) {
  T value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc{} || end != word.data() + word.size()) return std::nullopt;
  return value;
}

template <typename T>
std::optional<T> ParseElement(std::string_view word) {
  if constexpr (std::is_same_v<T, bool>) {
    if (word == "true" || word == "1") return true;
    if (word == "false" || word == "0") return false;
  } else {
    if (const std::optional<T> value = ParseExactly<T>(word)) return value;
    const double wide = ParseExactly<double>(word).value_or(NAN);
    if constexpr (std::is_floating_point_v<T>) {
      // It is too small for the type.
      if (std::abs(wide) < 1) return static_cast<T>(wide);
    } else if (std::trunc(wide) == wide && std::abs(wide) < 0x1p53) {
      // Some clients have no integers, and send 2 as 2.0.
      const auto whole = static_cast<int64_t>(wide);
      if (std::in_range<T>(whole)) return static_cast<T>(whole);
    }
  }
  return std::nullopt;
}

float Widened(DataType type, uint16_t bits) {
  if (type == DataType::kBf16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  const float size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

template <typename T>
void AppendElement(T value, std::string& text) {
  if constexpr (std::is_same_v<T, bool>) {
    text += value ? "true" : "false";
  } else {
    if constexpr (std::is_floating_point_v<T>) {
      // JSON has no words for the first three. These are Triton's and Python's.
      const char* const word = std::isnan(value)   ? "NaN"
                               : std::isinf(value) ? (value > 0 ? "Infinity" : "-Infinity")
                               : value == 0 && std::signbit(value) ? "-0.0"
                                                                   : nullptr;
      if (word != nullptr) return void(text += word);
    }
    std::array<char, 32> digits;
    text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  }
}

}  // namespace

ElementReader::ElementReader(std::string name, TensorSpec spec, Rope text)
    : name_(std::move(name)),
      spec_(std::move(spec)),
      text_(std::move(text)),
      missing_(spec_.elements()),
      elements_(spec_.bytes()) {
  Require(!IsHalf(spec_.type), "input '", name_, "' is ", spec_.type,
          ", which travels only as binary data");
  // Each element takes two bytes at least, so a short request cannot claim much memory.
  if (text_.size() / 2 < missing_) Refuse("has too few elements");
}

bool ElementReader::Step() {
  const std::string_view piece = TextAt(text_, position_, kElementStepBytes);
  for (const char letter : piece) Read(letter);
  elements_.Append(std::as_bytes(std::span(decoded_)));
  std::string().swap(decoded_);
  position_ += std::ssize(piece);
  if (position_ < text_.size()) return false;
  if (missing_ > 0) Refuse("has too few elements");
  return true;
}

void ElementReader::Read(char letter) {
  const bool is_space = letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t';
  if (!is_space && letter != ',' && letter != '[' && letter != ']') {
    word_ += letter;
    if (letter == '"' || word_.size() > kMaxNumberLength) Refuse("has an item that is no number");
    return;
  }
  if (!word_.empty()) EndWord();
  if (letter == ',') {
    if (!std::exchange(after_item_, false)) Refuse("has a comma too many");
  } else if (letter == '[') {
    if (!counts_.empty()) {
      if (is_flat_ || counts_.size() >= spec_.shape.size()) Refuse("is nested in another way");
      is_nested_ = true;
      BeginItem();
    }
    counts_.push_back(0);
  } else if (letter == ']') {
    if (!after_item_ && counts_.back() > 0) Refuse("has a comma too many");
    if (is_nested_ && counts_.back() != spec_.shape[counts_.size() - 1]) {
      Refuse("is nested in another way");
    }
    counts_.pop_back();
    after_item_ = true;
  }
}

void ElementReader::BeginItem() {
  if (after_item_) Refuse("lacks a comma");
  ++counts_.back();
}

void ElementReader::EndWord() {
  BeginItem();
  after_item_ = true;
  is_flat_ = !is_nested_;
  if (is_nested_ && counts_.size() != spec_.shape.size()) Refuse("is nested in another way");
  if (missing_-- == 0) Refuse("has too many elements");
  WithElementType(spec_.type, [this]<typename T>(T /*zero*/) {
    const std::optional<T> value = ParseElement<T>(word_);
    if (!value) Refuse(StrCat("has ", word_, ", which is no value of that type"));
    decoded_.append(reinterpret_cast<const char*>(&*value), sizeof(T));
  });
  word_.clear();
}

void ElementReader::Refuse(std::string_view fault) const {
  Fail(StatusCode::kInvalidArgument, "input '", name_, "' is ", spec_.type, " of shape ",
       spec_.shape, ", and its data ", fault);
}

void AppendElements(DataType type, Bytes elements, std::string& text) {
  WithElementType(type, [&]<typename T>(T value) {
    for (size_t at = 0; at < elements.size(); at += sizeof(T)) {
      std::memcpy(&value, &elements[at], sizeof(T));
      text += ',';
      IsHalf(type) ? AppendElement(Widened(type, static_cast<uint16_t>(value)), text)
                   : AppendElement(value, text);
    }
  });
}

}  // namespace cuboid::server
