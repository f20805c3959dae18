#include "client/formats/canvas.h"

#include <stb_easy_font.h>
#include <stb_image_write.h>

#include <algorithm>
#include <cmath>
#include <new>

namespace cuboid::client {
namespace {

constexpr int kFontScale = 2;

std::string Ascii(const std::string& utf8) {
  std::string ascii;
  for (const unsigned char byte : utf8) {
    const bool continues_character = (byte & 0xc0) == 0x80;
    if (!continues_character) ascii += byte >= ' ' && byte <= '~' ? static_cast<char>(byte) : '?';
  }
  return ascii;
}

}  // namespace

Canvas::Canvas(int width, int height, const Colour& background)
    : width_(width), height_(height), rgb_(size_t{3} * width * height) {
  Fill(0, 0, width, height, background);
}

void Canvas::Fill(int left, int top, int width, int height, const Colour& colour) {
  for (int64_t y = std::max(top, 0); y < std::min(top + height, height_); ++y) {
    for (int64_t x = std::max(left, 0); x < std::min(left + width, width_); ++x) {
      int64_t at = 3 * (y * width_ + x);
      for (const double channel : colour) {
        rgb_[at++] = static_cast<uint8_t>(std::lround(255 * channel));
      }
    }
  }
}

void Canvas::Write(int left, int top, const std::string& text, const Colour& colour) {
  // The font gives each stroke as the four corners of a rectangle.
  struct Corner {
    float x, y, z;
    uint32_t colour;
  };
  using Stroke = std::array<Corner, 4>;
  constexpr size_t kMostStrokesInACharacter = 16;
  std::string ascii = Ascii(text);
  std::vector<Stroke> strokes(kMostStrokesInACharacter * ascii.size());
  strokes.resize(stb_easy_font_print(0, 0, ascii.data(), nullptr, strokes.data(),
                                     static_cast<int>(strokes.size() * sizeof(Stroke))));
  const auto pixels = [](float length) { return kFontScale * static_cast<int>(length); };
  for (const Stroke& stroke : strokes) {
    Fill(left + pixels(stroke[0].x), top + pixels(stroke[0].y), pixels(stroke[2].x - stroke[0].x),
         pixels(stroke[2].y - stroke[0].y), colour);
  }
}

int Canvas::TextWidth(const std::string& text) {
  return kFontScale * stb_easy_font_width(Ascii(text).data());
}

std::string Canvas::ToPng() const {
  std::string png;
  const auto append = [](void* out, void* data, int size) {
    static_cast<std::string*>(out)->append(static_cast<const char*>(data), size);
  };
  if (stbi_write_png_to_func(append, &png, width_, height_, 3, rgb_.data(), 3 * width_) == 0) {
    throw std::bad_alloc();
  }
  return png;
}

}  // namespace cuboid::client
