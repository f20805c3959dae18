#include "client/cli/parameters.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <sstream>

#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

std::string Trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t");
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

std::string LowerCase(std::string text) {
  std::transform(text.begin(), text.end(), text.begin(),
                 [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return text;
}

}  // namespace

std::pair<std::string, std::string> SplitAssignment(const std::string& text,
                                                    const std::string& usage) {
  const size_t equals = text.find('=');
  const std::string key = Trimmed(text.substr(0, equals));
  Require(equals != std::string::npos && !key.empty(), "'", text, "' should have the form ", usage);
  return {key, Trimmed(text.substr(equals + 1))};
}

Shape ParseIntegers(std::string text) {
  std::replace_if(
      text.begin(), text.end(),
      [](char c) { return std::string_view(",xX[]()").find(c) != std::string_view::npos; }, ' ');
  std::istringstream words(text);
  Shape values;
  for (double value = 0; !(words >> std::ws).eof();) {
    if (!(words >> value) || value != std::trunc(value) || std::abs(value) > kMaxSize) return {};
    values.push_back(static_cast<int64_t>(value));
  }
  return values;
}

std::map<std::string, Shape> ParseShapes(const std::vector<std::string>& arguments) {
  std::map<std::string, Shape> shapes;
  for (const std::string& argument : arguments) {
    const auto [name, text] = argument.find('=') == std::string::npos
                                  ? std::pair(std::string(), argument)
                                  : SplitAssignment(argument, "--shape NAME=SHAPE");
    const Shape shape = ParseIntegers(text);
    Require(!shape.empty() && shape.size() <= kMaxRank, "--shape needs 1 to ", kMaxRank,
            " sizes, such as 1,1,64,64,64, not '", text, "'");
    Require(shapes.emplace(name, shape).second, "--shape is given twice for one input");
  }
  return shapes;
}

Parameters::Parameters(const std::vector<std::string>& assignments) {
  for (const std::string& assignment : assignments) {
    const auto [key, value] = SplitAssignment(assignment, "-p KEY=VALUE");
    Require(values_.emplace(LowerCase(key), value).second, "the parameter ", key,
            " is given twice");
  }
}

std::string Parameters::Word(const std::string& name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? "" : LowerCase(found->second);
}

std::array<int64_t, 3> Parameters::ThreeAxes(const std::string& name,
                                             std::array<int64_t, 3> fallback) const {
  const Shape values = Integers(name);
  if (values.size() == 1) return {values[0], values[0], values[0]};
  if (values.size() == 3) return {values[0], values[1], values[2]};
  return fallback;
}

Format Parameters::data_format() const {
  const Format format = FormatFromName(Word("data_format")).value_or(Format::kNhwc);
  return IsFilterFormat(format) ? Format::kNhwc : format;
}

Format Parameters::filter_format() const {
  const Format format = FormatFromName(Word("filter_format")).value_or(Format::kHwio);
  return IsFilterFormat(format) ? format : Format::kHwio;
}

}  // namespace cuboid::client
