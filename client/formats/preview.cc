#include "client/formats/preview.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <set>
#include <vector>

#include "client/formats/canvas.h"
#include "kernels/base/text.h"

namespace cuboid::client {
namespace {

constexpr int kPanelPixels = 434;
constexpr int kGap = 8;

constexpr Colour kBackground = {0.125, 0.125, 0.125};
constexpr Colour kWhite = {1, 1, 1};
constexpr Colour kBlack = {0, 0, 0};

// One direction on the screen: rightwards or downwards.
struct Direction {
  int axis = 0;
  bool flipped = false;
};

struct Panel {
  Direction across;
  Direction down;
  // The letters for its left and right edges: left, right, anterior or posterior.
  std::array<std::string, 2> sides;
  int width = 0;
  int height = 0;
  // One for each pixel.
  std::vector<double> image;
  std::vector<double> labels;
};

std::array<Panel, 3> ChoosePanels(const Geometry& geometry) {
  if (!geometry.has_orientation()) {
    return {{{{2}, {1}}, {{2}, {0}}, {{1}, {0}}}};
  }
  // Match each direction of space with the axis that comes closest to it.
  const Affine affine = geometry.AffineInMillimetres();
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
  return {{{anterior, inferior, {"P", "A"}},
           {right, inferior, {"L", "R"}},
           {right, posterior, {"L", "R"}}}};
}

// The volume that the panels show, and the point of it that all three pass through.
struct View {
  Shape shape;
  std::array<double, 3> centre;
};

// The value of `array`, which lies on the view as `grid` says, at each pixel; 0 beyond its edges.
// Reads only the voxels that are shown, so a preview of a huge volume costs no more.
std::vector<double> Sample(const Array& array, const GridMap& grid, const View& view,
                           const Panel& panel) {
  Box voxel{{0, 0, 0}, {1, 1, 1}};
  const auto move_to = [&](int axis, double position) {
    const double index = std::floor((position - grid[axis].start) / grid[axis].step + 0.5);
    const bool inside = index >= 0 && index < static_cast<double>(array.shape[axis]);
    voxel.offset[axis] = inside ? static_cast<int64_t>(index) : -1;
  };
  const auto move_to_pixel = [&](Direction direction, int pixel, int pixels) {
    const double share = (pixel + 0.5) / pixels;
    const auto size = static_cast<double>(view.shape[direction.axis]);
    move_to(direction.axis, (direction.flipped ? 1 - share : share) * size - 0.5);
  };
  for (int axis = 0; axis < 3; ++axis) move_to(axis, view.centre[axis]);
  std::vector<double> values;
  for (int y = 0; y < panel.height; ++y) {
    move_to_pixel(panel.down, y, panel.height);
    for (int x = 0; x < panel.width; ++x) {
      move_to_pixel(panel.across, x, panel.width);
      double& value = values.emplace_back();
      if (std::count(voxel.offset.begin(), voxel.offset.end(), -1) > 0) continue;
      array.Read(voxel, DataType::kFp64, reinterpret_cast<std::byte*>(&value));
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

struct LegendEntry {
  Colour colour;
  std::string text;
};

// The labels that the panels show.
std::vector<LegendEntry> LabelLegend(const std::array<Panel, 3>& panels, const Overlay& overlay) {
  constexpr size_t kMostEntries = 120;
  constexpr size_t kLongestName = 40;
  std::set<double> shown;
  for (const Panel& panel : panels) shown.insert(panel.labels.begin(), panel.labels.end());
  shown.erase(0);
  std::vector<LegendEntry> entries;
  for (const double label : shown) {
    if (entries.size() == kMostEntries) {
      entries.push_back({kBackground, StrCat("and ", shown.size() - kMostEntries, " more")});
      break;
    }
    std::string text = std::to_string(std::llround(label));
    if (label > 0 && label <= UINT32_MAX) {
      const auto name = overlay.names.find(static_cast<uint32_t>(label));
      if (name != overlay.names.end()) text += " " + name->second.substr(0, kLongestName);
    }
    entries.push_back({LabelColour(label), text});
  }
  return entries;
}

// Entries stand in columns of equal width, below the panels.
class Legend {
 public:
  Legend(std::vector<LegendEntry> entries, int width) : entries_(std::move(entries)) {
    for (const LegendEntry& entry : entries_) {
      column_width_ = std::max(column_width_, kSwatch + 3 * kGap + Canvas::TextWidth(entry.text));
    }
    columns_ = std::max(width / column_width_, 1);
  }

  int height() const {
    return kRow * ((static_cast<int>(entries_.size()) + columns_ - 1) / columns_);
  }

  void Draw(Canvas& canvas, int top) const {
    for (int index = 0; index < std::ssize(entries_); ++index) {
      const int x = kGap + index % columns_ * column_width_;
      const int y = top + index / columns_ * kRow;
      canvas.Fill(x, y, kSwatch, kSwatch, entries_[index].colour);
      canvas.Write(x + kSwatch + kGap, y, entries_[index].text, kWhite);
    }
  }

 private:
  static constexpr int kSwatch = 14;
  static constexpr int kRow = Canvas::kTextHeight + 4;

  std::vector<LegendEntry> entries_;
  int column_width_ = 1;
  int columns_ = 1;
};

void DrawPanel(Canvas& canvas, const Panel& panel, int left, int top,
               const std::array<double, 2>& range) {
  size_t pixel = 0;
  for (int y = top; y < top + panel.height; ++y) {
    for (int x = left; x < left + panel.width; ++x) {
      canvas.Fill(x, y, 1, 1, Shade(panel, pixel++, range));
    }
  }
  const auto mark = [&](int x, const std::string& side) {
    const int y = top + (panel.height - Canvas::kTextHeight) / 2;
    canvas.Fill(x - 2, y - 2, Canvas::TextWidth(side) + 2, Canvas::kTextHeight - 2, kBlack);
    canvas.Write(x, y, side, kWhite);
  };
  if (panel.sides[0].empty()) return;
  mark(left + 2, panel.sides[0]);
  mark(left + panel.width - Canvas::TextWidth(panel.sides[1]), panel.sides[1]);
}

}  // namespace

std::string DrawPreview(const std::optional<Array>& image, const std::optional<Overlay>& overlay,
                        const Geometry& geometry) {
  // The slices pass through the middle of the labels, which may cover only a part of the image.
  View view{image ? image->shape : overlay->labels.shape};
  std::array<double, 3> extent{};
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t middle = (overlay ? overlay->labels.shape : view.shape)[axis] / 2;
    const AxisMap map = overlay ? overlay->grid[axis] : AxisMap();
    view.centre[axis] = map.start + map.step * static_cast<double>(middle);
    extent[axis] = geometry.voxel_size[axis] * static_cast<double>(view.shape[axis]);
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
    if (image) panel.image = Sample(*image, kSameGrid, view, panel);
    if (overlay) panel.labels = Sample(overlay->labels, overlay->grid, view, panel);
    width += panel.width + kGap;
    height = std::max(height, panel.height + 2 * kGap);
  }

  const std::array<double, 2> range = GreyRange(panels);
  const std::vector<LegendEntry> greys = {{kBlack, StrCat(range[0])}, {kWhite, StrCat(range[1])}};
  const Legend legend(overlay ? LabelLegend(panels, *overlay) : greys, width);
  Canvas canvas(width, height + legend.height(), kBackground);
  int left = kGap;
  for (const Panel& panel : panels) {
    DrawPanel(canvas, panel, left, (height - panel.height) / 2, range);
    left += panel.width + kGap;
  }
  legend.Draw(canvas, height);
  return canvas.ToPng();
}

}  // namespace cuboid::client
