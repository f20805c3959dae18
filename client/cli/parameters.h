// The -p options. The server judges them; the client reads a few, to lay out axes and geometry.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/layout.h"
#include "kernels/base/shape.h"

namespace cuboid::client {

// Splits "KEY=VALUE". `usage` shows the right form in the error, such as "-p KEY=VALUE".
std::pair<std::string, std::string> SplitAssignment(const std::string& text,
                                                    const std::string& usage);

// The integers in "1,2,3", "[1, 2, 3]" or "1x2x3". Empty if the text holds anything else.
Shape ParseIntegers(std::string text);

// The --shape options. The main input's shape is under the empty name.
std::map<std::string, Shape> ParseShapes(const std::vector<std::string>& arguments);

class Parameters {
 public:
  explicit Parameters(const std::vector<std::string>& assignments);

  const std::map<std::string, std::string>& values() const { return values_; }
  // In lower case. These are empty if the parameter is absent.
  std::string Word(const std::string& name) const;
  Shape Integers(const std::string& name) const { return ParseIntegers(Word(name)); }
  // Three integers, or one that stands for all three.
  std::array<int64_t, 3> ThreeAxes(const std::string& name, std::array<int64_t, 3> fallback) const;

  // A name that is unknown, or of the wrong kind, gives the default, for the server to refuse.
  Format data_format() const;
  Format filter_format() const;

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace cuboid::client
