#include "server/models/parameters.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "kernels/base/status.h"

namespace cuboid {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";
constexpr size_t kMaxListLength = 64;
constexpr size_t kMaxQuotedLength = 100;

std::string Normalize(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  std::string word(text.substr(0, text.find_last_not_of(kSpaces) + 1));
  for (char& letter : word) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return word;
}

// A status travels in gRPC's metadata, which holds a few kilobytes.
std::string Quote(std::string_view text) {
  return StrCat("'", text.substr(0, kMaxQuotedLength),
                text.size() > kMaxQuotedLength ? "...'" : "'");
}

std::string Join(const std::vector<std::string_view>& words) {
  std::string text;
  for (const std::string_view word : words) text.append(text.empty() ? "" : ", ").append(word);
  return text;
}

// Loses nothing, so that typed values and text can share one parser.
std::string AsText(const ParameterValue& value) {
  if (const bool* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const double* number = std::get_if<double>(&value)) {
    std::array<char, 32> digits{};
    return {digits.data(), std::to_chars(digits.begin(), digits.end(), *number).ptr};
  }
  return std::visit([](const auto& other) { return StrCat(other); }, value);
}

template <typename T>
std::optional<T> Parse(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T value{};
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc{} || result.ptr != end) return std::nullopt;
  return value;
}

// JSON clients have no integers, and send 2 as 2.0.
std::optional<int64_t> ParseInteger(std::string_view text) {
  if (const auto integer = Parse<int64_t>(text)) return integer;
  const auto number = Parse<double>(text);
  if (!number || std::trunc(*number) != *number || std::abs(*number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*number);
}

// Brackets count as spaces, so Python's str() of a tuple or of a list of pairs will do.
std::optional<Shape> ParseIntegers(std::string_view text) {
  constexpr std::string_view kSeparators = ", \t\r\n[]()";
  Shape values;
  bool comma_allowed = false;
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of(kSeparators), text.size());
    if (length > 0) {
      const std::optional<int64_t> value = ParseInteger(text.substr(0, length));
      if (!value || values.size() == kMaxListLength) return std::nullopt;
      values.push_back(*value);
      comma_allowed = true;
    } else if (text.front() == ',' && !std::exchange(comma_allowed, false)) {
      return std::nullopt;
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return values;
}

}  // namespace

bool IsReservedParameter(std::string_view name) {
  return name.starts_with("triton_") || name == "priority" || name == "timeout" ||
         name == "sequence_id" || name == "sequence_start" || name == "sequence_end";
}

ParameterReader::ParameterReader(const Parameters& parameters, std::string_view model,
                                 const std::vector<std::string_view>& known) {
  for (const auto& [written, value] : parameters) {
    const std::string name = Normalize(written);
    if (IsReservedParameter(name)) continue;
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      Fail(StatusCode::kInvalidArgument, model, " has no parameter ", Quote(written), " (given as ",
           Quote(AsText(value)), "); it takes ", Join(known));
    }
    Require(values_.emplace(name, &value).second, "the parameter ", name, " is given twice");
  }
}

std::optional<bool> ParameterReader::Flag(std::string_view name) const {
  const std::optional<std::string> word = Word(name);
  if (!word) return std::nullopt;
  if (word == "true" || word == "1") return true;
  if (word == "false" || word == "0") return false;
  Refuse(name, "true or false");
}

std::optional<int64_t> ParameterReader::Integer(std::string_view name) const {
  const std::optional<std::string> word = Word(name);
  if (!word) return std::nullopt;
  if (const auto value = ParseInteger(*word)) return value;
  Refuse(name, "an integer");
}

std::optional<double> ParameterReader::Number(std::string_view name) const {
  const std::optional<std::string> word = Word(name);
  if (!word) return std::nullopt;
  if (const auto value = Parse<double>(*word)) return value;
  Refuse(name, "a number");
}

std::optional<std::variant<int64_t, uint64_t, double>> ParameterReader::ExactNumber(
    std::string_view name) const {
  const std::optional<std::string> word = Word(name);
  if (!word) return std::nullopt;
  if (word == "true" || word == "false") return int64_t{word == "true"};
  if (word == "-0") return -0.0;
  if (const auto value = Parse<int64_t>(*word)) return *value;
  if (const auto value = Parse<uint64_t>(*word)) return *value;
  return Number(name);
}

std::optional<Shape> ParameterReader::Integers(std::string_view name) const {
  const std::optional<std::string> word = Word(name);
  if (!word) return std::nullopt;
  if (auto values = ParseIntegers(*word)) return values;
  Refuse(name, "a short list of integers with commas between them");
}

std::optional<Axes3> ParameterReader::ThreeAxes(std::string_view name) const {
  const std::optional<std::string> word = Word(name);
  if (!word) return std::nullopt;
  const Shape values = ParseIntegers(*word).value_or(Shape{});
  if (values.size() == 1) return Axes3{values[0], values[0], values[0]};
  if (values.size() == 3) return Axes3{values[0], values[1], values[2]};
  Refuse(name, "one integer, or three for depth, height and width");
}

std::optional<std::string> ParameterReader::Word(std::string_view name) const {
  const ParameterValue* value = Find(name);
  if (value == nullptr) return std::nullopt;
  return Normalize(AsText(*value));
}

void ParameterReader::Refuse(std::string_view name, std::string_view rule) const {
  const ParameterValue* value = Find(name);
  Fail(StatusCode::kInvalidArgument, "the parameter ", name, " is ",
       value == nullptr ? "missing" : Quote(AsText(*value)), ", but must be ", rule);
}

const ParameterValue* ParameterReader::Find(std::string_view name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? nullptr : found->second;
}

void ParameterReader::RefuseChoice(std::string_view name,
                                   const std::vector<std::string_view>& words) const {
  Refuse(name, "one of " + Join(words));
}

Precision ReadPrecision(const ParameterReader& parameters) {
  return parameters
      .Choice<Precision>("precision", {{"exact", Precision::kExact}, {"fast", Precision::kFast}})
      .value_or(Precision::kExact);
}

}  // namespace cuboid
