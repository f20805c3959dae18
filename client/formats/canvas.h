// An RGB picture to draw pixels and short lines of text on.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace cuboid::client {

// Red, green and blue, from 0 to 1.
using Colour = std::array<double, 3>;

class Canvas {
 public:
  static constexpr int kTextHeight = 20;

  Canvas(int width, int height, const Colour& background);

  // What falls outside the picture is left out.
  void Fill(int left, int top, int width, int height, const Colour& colour);
  // The font has only ASCII. Any other character is drawn as a question mark.
  void Write(int left, int top, const std::string& text, const Colour& colour);
  static int TextWidth(const std::string& text);

  std::string ToPng() const;

 private:
  int width_;
  int height_;
  std::vector<uint8_t> rgb_;
};

}  // namespace cuboid::client
