#include "kernels/base/layout.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ostream>
#include <string>

#include "kernels/base/status.h"

namespace cuboid {
namespace {

struct FormatTraits {
  std::string_view name;
  // The axes in order, where * is all the spatial ones.
  std::string_view axes;
  // The axis that is divided by the vector width, if any.
  char divided = 0;
};

constexpr std::array<FormatTraits, 9> kFormats = {{
    {"NHWC", "N*C"},
    {"NCHW", "NC*"},
    {"HWNC", "*NC"},
    {"HWCN", "*CN"},
    {"NCHW_VECT_C", "NC*", 'C'},
    {"NHWC_VECT_W", "N*C", 'W'},
    {"HWIO", "*IO"},
    {"OIHW", "OI*"},
    {"OIHW_VECT_I", "OI*", 'I'},
}};

const FormatTraits& Traits(Format format) { return kFormats.at(static_cast<size_t>(format)); }

int OtherAxes(Format format) { return Traits(format).divided == 0 ? 2 : 3; }
char BatchLetter(Format format) { return IsFilterFormat(format) ? 'O' : 'N'; }
char ChannelLetter(Format format) { return IsFilterFormat(format) ? 'I' : 'C'; }

}  // namespace

bool IsFilterFormat(Format format) { return format >= Format::kHwio; }

std::string_view Name(Format format) { return Traits(format).name; }

std::optional<Format> FormatFromName(std::string_view name) {
  std::string upper(name);
  for (char& letter : upper) {
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  if (const size_t depth = upper.find("DHW"); depth != std::string::npos) upper.erase(depth, 1);
  for (size_t i = 0; i < kFormats.size(); ++i) {
    if (kFormats[i].name == upper) return static_cast<Format>(i);
  }
  return std::nullopt;
}

std::ostream& operator<<(std::ostream& out, Format format) { return out << Name(format); }

Layout::Layout(Format format, int spatial_axes) : format_(format), spatial_axes_(spatial_axes) {
  Require(spatial_axes >= 1 && spatial_axes <= 3, "the format ", format,
          " takes 1 to 3 spatial axes, not ", spatial_axes);
}

Layout Layout::OfShape(Format format, const Shape& shape) {
  const int others = OtherAxes(format);
  const int spatial_axes = static_cast<int>(shape.size()) - others;
  Require(spatial_axes >= 1 && spatial_axes <= 3, "a tensor in the format ", format, " has rank ",
          others + 1, " to ", others + 3, ", but this one has the shape ", shape);
  return {format, spatial_axes};
}

int Layout::rank() const { return spatial_axes_ + OtherAxes(format_); }

int Layout::Axis(char letter) const {
  const std::string_view axes = Traits(format_).axes;
  const auto first_spatial = static_cast<int>(axes.find('*'));
  if (letter == BatchLetter(format_) || letter == ChannelLetter(format_)) {
    const auto position = static_cast<int>(axes.find(letter));
    return position < first_spatial ? position : position + spatial_axes_ - 1;
  }
  const size_t from_last = std::string_view("WHD").find(letter);
  const int spatial = from_last == std::string_view::npos
                          ? letter - '0'
                          : spatial_axes_ - 1 - static_cast<int>(from_last);
  Require(spatial >= 0 && spatial < spatial_axes_, "the format ", format_, " with ", spatial_axes_,
          " spatial axes has no axis ", letter);
  return first_spatial + spatial;
}

std::optional<int> Layout::DividedAxis() const {
  const char letter = Traits(format_).divided;
  if (letter == 0) return std::nullopt;
  return Axis(letter);
}

AxisOrder Layout::ChannelsLastOrder() const {
  AxisOrder order = {Axis(BatchLetter(format_))};
  for (int i = 0; i < spatial_axes_; ++i) order.push_back(Axis('0') + i);
  order.push_back(Axis(ChannelLetter(format_)));
  if (const std::optional<int> divided = DividedAxis()) {
    order.insert(std::find(order.begin(), order.end(), *divided) + 1, rank() - 1);
  }
  return order;
}

LayoutSizes Layout::SizesOf(const Shape& shape) const {
  RequireRank(shape);
  Shape whole = shape;
  if (const std::optional<int> divided = DividedAxis()) {
    whole[*divided] = CheckedMul(whole[*divided], shape.back());
  }
  const auto spatial = whole.begin() + Axis('0');
  return {.batch = whole[Axis(BatchLetter(format_))],
          .spatial = Shape(spatial, spatial + spatial_axes_),
          .channels = whole[Axis(ChannelLetter(format_))]};
}

int64_t Layout::VectorWidthOf(const Shape& shape) const {
  RequireRank(shape);
  return DividedAxis() ? shape.back() : 1;
}

Shape Layout::ShapeOf(const LayoutSizes& sizes, int64_t vector_width) const {
  Require(std::ssize(sizes.spatial) == spatial_axes_, "the sizes ", sizes.spatial, " are not for ",
          spatial_axes_, " spatial axes");
  Shape shape(rank());
  shape[Axis(BatchLetter(format_))] = sizes.batch;
  shape[Axis(ChannelLetter(format_))] = sizes.channels;
  std::copy(sizes.spatial.begin(), sizes.spatial.end(), shape.begin() + Axis('0'));
  if (const std::optional<int> divided = DividedAxis()) {
    Require(vector_width > 0, "the vector_width of ", format_, " is ", vector_width,
            ", but must be positive");
    Require(shape[*divided] % vector_width == 0, "the format ", format_, " needs ",
            Traits(format_).divided, " to be a multiple of the vector_width ", vector_width,
            ", but it is ", shape[*divided]);
    shape[*divided] /= vector_width;
    shape.back() = vector_width;
  }
  return shape;
}

void Layout::RequireRank(const Shape& shape) const {
  Require(std::ssize(shape) == rank(), "a tensor in the format ", format_, " with ", spatial_axes_,
          " spatial axes has rank ", rank(), ", but this one has the shape ", shape);
}

Shape ConvertShape(const Shape& shape, Format from, Format to, int64_t vector_width) {
  Require(IsFilterFormat(from) == IsFilterFormat(to), "cannot convert from ", from, " to ", to,
          ": one is a format of data and the other of filters");
  const Layout source = Layout::OfShape(from, shape);
  return Layout(to, source.spatial_axes()).ShapeOf(source.SizesOf(shape), vector_width);
}

}  // namespace cuboid
