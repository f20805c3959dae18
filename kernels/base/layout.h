// The named orders of a tensor's axes, for 1 to 3 spatial axes. Nothing else knows where a format
// keeps an axis.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string_view>

#include "kernels/base/shape.h"

namespace cuboid {

// "HW" stands for all the spatial axes, and v for the vector width.
enum class Format {
  // Of data.
  kNhwc,
  kNchw,
  kHwnc,
  kHwcn,
  kNchwVectC,  // [N, C/v, spatial..., v]
  kNhwcVectW,  // [N, spatial..., W/v, C, v]
  // Of filters.
  kHwio,
  kOihw,
  kOihwVectI,  // [O, I/v, spatial..., v]
};

bool IsFilterFormat(Format format);

// "NHWC", "NCHW_VECT_C".
std::string_view Name(Format format);
// Takes any letter case, and the spellings with D, such as "NCDHW".
std::optional<Format> FormatFromName(std::string_view name);
std::ostream& operator<<(std::ostream& out, Format format);

// A tensor's sizes, whatever its format.
struct LayoutSizes {
  int64_t batch = 1;  // N, or a filter's O.
  Shape spatial;
  int64_t channels = 1;  // C, or a filter's I.

  bool operator==(const LayoutSizes&) const = default;
};

// A format with a given number of spatial axes. Every failure is INVALID_ARGUMENT.
class Layout {
 public:
  Layout(Format format, int spatial_axes);
  // The layout that gives `format` the rank of `shape`.
  static Layout OfShape(Format format, const Shape& shape);

  Format format() const { return format_; }
  int spatial_axes() const { return spatial_axes_; }
  int rank() const;

  // The index of the axis N or C (O or I in a filter), of the spatial axis D, H or W counted from
  // the last, or of the spatial axis '0' to '2' counted from the first.
  int Axis(char letter) const;
  // The axis that a vector format divides by v. The v elements lie along the last axis.
  std::optional<int> DividedAxis() const;

  // With its axes put in this order, a tensor has its elements in the sequence [N, spatial..., C],
  // or [O, spatial..., I].
  AxisOrder ChannelsLastOrder() const;

  LayoutSizes SizesOf(const Shape& shape) const;
  // v in a vector format, and 1 in the others.
  int64_t VectorWidthOf(const Shape& shape) const;
  // Only a vector format reads `vector_width`, which must divide its axis.
  Shape ShapeOf(const LayoutSizes& sizes, int64_t vector_width) const;

 private:
  void RequireRank(const Shape& shape) const;

  Format format_;
  int spatial_axes_;
};

// The shape in the format `to` of a tensor that has `shape` in the format `from`.
Shape ConvertShape(const Shape& shape, Format from, Format to, int64_t vector_width);

}  // namespace cuboid
