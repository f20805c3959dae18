#include "client/formats/preview.h"

#include <stb_image_write.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <new>
#include <numbers>
#include <vector>

namespace cuboid::client {
namespace {

constexpr int kPanelPixels = 434;
constexpr int kGap = 8;

using Colour = std::array<double, 3>;

// One direction on the screen: rightwards or downwards.
struct Direction {
  int axis = 0;
  bool flipped = false;
};

struct Panel {
  Direction across;
  Direction down;
  int width = 0;
  int height = 0;
  // One for each pixel.
  std::vector<double> image;
  std::vector<double> labels;
};

std::array<Panel, 3> ChoosePanels(const Geometry& geometry) {
  if (geometry.sform_code <= 0 && geometry.qform_code <= 0) {
    return {{{{2}, {1}}, {{2}, {0}}, {{1}, {0}}}};
  }
  // Match each direction of space with the axis that comes closest to it.
  const Affine& affine = geometry.sform_code > 0 ? geometry.sform : geometry.qform;
  std::array<int, 3> axes = {0, 1, 2};
  std::array<int, 3> best = axes;
  const auto score = [&](const std::array<int, 3>& a) {
    return std::abs(affine[0][a[0]] * affine[1][a[1]] * affine[2][a[2]]);
  };
  while (std::next_permutation(axes.begin(), axes.end())) {
    if (score(axes) > score(best)) best = axes;
  }
  const Direction right{best[0], affine[0][best[0]] < 0};
  const Direction anterior{best[1], affine[1][best[1]] < 0};
  const Direction posterior{best[1], !anterior.flipped};
  const Direction inferior{best[2], affine[2][best[2]] > 0};
  return {{{anterior, inferior}, {right, inferior}, {right, posterior}}};
}

// Reads only the voxels that are shown, so a preview of a huge volume costs no more.
std::vector<double> Sample(const Array& array, const Panel& panel) {
  const auto index = [&](Direction direction, int64_t pixel, int64_t pixels) {
    const int64_t size = array.shape[direction.axis];
    const int64_t nearest = (2 * pixel + 1) * size / (2 * pixels);
    return direction.flipped ? size - 1 - nearest : nearest;
  };
  Box voxel{{array.shape[0] / 2, array.shape[1] / 2, array.shape[2] / 2}, {1, 1, 1}};
  std::vector<double> values;
  for (int y = 0; y < panel.height; ++y) {
    voxel.offset[panel.down.axis] = index(panel.down, y, panel.height);
    for (int x = 0; x < panel.width; ++x) {
      voxel.offset[panel.across.axis] = index(panel.across, x, panel.width);
      array.Read(voxel, DataType::kFp64, reinterpret_cast<std::byte*>(&values.emplace_back()));
    }
    array.storage->Passed(int64_t{panel.width} << 12);  // Each voxel may have mapped a page.
  }
  return values;
}

// Black and white, set so that a few extreme voxels do not wash out the rest.
std::array<double, 2> GreyRange(const std::array<Panel, 3>& panels) {
  std::vector<double> values;
  for (const Panel& panel : panels) {
    std::copy_if(panel.image.begin(), panel.image.end(), std::back_inserter(values),
                 [](double value) { return std::isfinite(value); });
  }
  if (values.empty()) return {0, 1};
  std::sort(values.begin(), values.end());
  size_t clipped = values.size() / 200;
  if (values[clipped] == values[values.size() - 1 - clipped]) clipped = 0;
  return {values[clipped], values[values.size() - 1 - clipped]};
}

// Steps of the golden angle keep the hues of nearby labels far apart.
Colour LabelColour(double label) {
  const double hue = std::fmod(std::abs(label - 1) * std::numbers::phi, 1.0) * 6;
  const auto channel = [&](double shift) {
    return std::clamp(std::abs(std::fmod(hue + shift, 6.0) - 3) - 1, 0.1, 1.0);
  };
  return {channel(0), channel(4), channel(2)};
}

Colour Shade(const Panel& panel, size_t pixel, const std::array<double, 2>& range) {
  double grey = panel.image.empty() ? 0 : (panel.image[pixel] - range[0]) / (range[1] - range[0]);
  grey = std::isnan(grey) ? 0 : std::clamp(grey, 0.0, 1.0);
  if (panel.labels.empty() || panel.labels[pixel] == 0) return {grey, grey, grey};
  const double opacity = panel.image.empty() ? 1 : 0.45;
  Colour colour = LabelColour(panel.labels[pixel]);
  for (double& channel : colour) channel = opacity * channel + (1 - opacity) * grey;
  return colour;
}

}  // namespace

std::string DrawPreview(const std::optional<Array>& image, const std::optional<Array>& labels,
                        const Geometry& geometry) {
  std::array<double, 3> extent = geometry.voxel_size;
  for (const auto* array : {&image, &labels}) {
    for (size_t axis = 0; axis < 3 && array->has_value(); ++axis) {
      extent[axis] = geometry.voxel_size[axis] * static_cast<double>((*array)->shape[axis]);
    }
  }
  const double longest = *std::max_element(extent.begin(), extent.end());
  const auto pixels = [&](Direction direction) {
    return static_cast<int>(
        std::max(1.0, std::round(kPanelPixels * extent[direction.axis] / longest)));
  };

  std::array<Panel, 3> panels = ChoosePanels(geometry);
  int width = kGap;
  int height = 0;
  for (Panel& panel : panels) {
    panel.width = pixels(panel.across);
    panel.height = pixels(panel.down);
    if (image) panel.image = Sample(*image, panel);
    if (labels) panel.labels = Sample(*labels, panel);
    width += panel.width + kGap;
    height = std::max(height, panel.height + 2 * kGap);
  }

  constexpr uint8_t kBackground = 32;
  std::vector<uint8_t> rgb(size_t{3} * width * height, kBackground);
  const std::array<double, 2> range = GreyRange(panels);
  size_t left = kGap;
  for (const Panel& panel : panels) {
    const size_t top = (height - panel.height) / 2;
    for (size_t pixel = 0; pixel < static_cast<size_t>(panel.width) * panel.height; ++pixel) {
      size_t at = 3 * ((top + pixel / panel.width) * width + left + pixel % panel.width);
      for (const double channel : Shade(panel, pixel, range)) {
        rgb[at++] = static_cast<uint8_t>(std::lround(255 * channel));
      }
    }
    left += panel.width + kGap;
  }

  std::string png;
  const auto append = [](void* out, void* data, int size) {
    static_cast<std::string*>(out)->append(static_cast<const char*>(data), size);
  };
  if (stbi_write_png_to_func(append, &png, width, height, 3, rgb.data(), 3 * width) == 0) {
    throw std::bad_alloc();
  }
  return png;
}

}  // namespace cuboid::client
