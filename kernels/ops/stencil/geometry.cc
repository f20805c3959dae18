#include "kernels/ops/stencil/geometry.h"

#include <algorithm>

#include "kernels/base/status.h"

namespace cuboid {
namespace {

constexpr int64_t kMaxPadding = int64_t{1} << 31;
constexpr std::array<std::string_view, 3> kAxisNames = {"depth", "height", "width"};

void RequireBetween(const Axes3& values, int64_t low, int64_t high, std::string_view name) {
  for (const int64_t value : values) {
    if (value >= low && value <= high) continue;
    Fail(StatusCode::kInvalidArgument, name, " ", Shape(values.begin(), values.end()),
         " must be from ", low, " to ", high);
  }
}

void SplitPadding(StencilAxis& axis, int64_t total, Padding::Kind kind) {
  total = std::max<int64_t>(total, 0);
  axis.pad_before = kind == Padding::Kind::kSame ? total / 2 : total - total / 2;
  axis.pad_after = total - axis.pad_before;
}

void PlaceForward(StencilAxis& axis, const StencilOptions& options) {
  if (options.padding.kind != Padding::Kind::kExplicit) {
    axis.output = CeilDiv(axis.input, axis.stride);
    SplitPadding(axis, (axis.output - 1) * axis.stride + axis.span() - axis.input,
                 options.padding.kind);
    return;
  }
  const int64_t slack = axis.input + axis.pad_before + axis.pad_after - axis.span() +
                        (options.ceil_mode ? axis.stride - 1 : 0);
  axis.output = slack < 0 ? 0 : slack / axis.stride + 1;
  if (options.ceil_mode && (axis.output - 1) * axis.stride >= axis.input + axis.pad_before) {
    --axis.output;
  }
}

void PlaceTransposed(StencilAxis& axis, Padding::Kind kind, int64_t output_padding) {
  const int64_t full = CheckedMul(axis.input - 1, axis.stride) + axis.span();
  if (kind == Padding::Kind::kExplicit) {
    axis.output = full - axis.pad_before - axis.pad_after + output_padding;
    return;
  }
  axis.output = axis.input * axis.stride + output_padding;
  SplitPadding(axis, axis.span() - axis.stride, kind);
}

}  // namespace

Range StencilAxis::Reach(Range outputs) const {
  if (!transposed) {
    return {outputs.begin * stride - pad_before, (outputs.end - 1) * stride - pad_before + span()};
  }
  return {CeilDiv(std::max<int64_t>(outputs.begin + pad_before - span() + 1, 0), stride),
          CeilDiv(std::max<int64_t>(outputs.end + pad_before, 0), stride)};
}

StencilGeometry StencilGeometry::Plan(const Shape& input, const Axes3& taps,
                                      const StencilOptions& options, std::string_view noun) {
  Require(input.size() == 5, "the input must have rank 5, but has the shape ", input);
  ElementCount(input);
  RequireBetween(taps, 1, kMaxStencilStep, StrCat("the sizes of the ", noun));
  RequireBetween(options.strides, 1, kMaxStencilStep, "strides");
  RequireBetween(options.dilations, 1, kMaxStencilStep, "dilations");
  RequireBetween(options.output_padding, 0, kMaxStencilStep, "output_padding");
  const int64_t least_padding = options.transposed ? -kMaxPadding : 0;
  RequireBetween(options.padding.before, least_padding, kMaxPadding, "padding");
  RequireBetween(options.padding.after, least_padding, kMaxPadding, "padding");

  StencilGeometry geometry = {.batch = input[0]};
  for (size_t i = 0; i < 3; ++i) {
    StencilAxis& axis = geometry.axes[i];
    axis = {.input = input[i + 1],
            .taps = taps[i],
            .stride = options.strides[i],
            .dilation = options.dilations[i],
            .pad_before = options.padding.before[i],
            .pad_after = options.padding.after[i],
            .transposed = options.transposed};
    if (options.transposed) {
      Require(options.output_padding[i] < std::max(axis.stride, axis.dilation), "output_padding ",
              options.output_padding[i], " must be less than the stride or the dilation along ",
              kAxisNames[i]);
      PlaceTransposed(axis, options.padding.kind, options.output_padding[i]);
    } else {
      PlaceForward(axis, options);
    }
    Require(axis.input > 0 && axis.output > 0, "the ", noun, " fits nowhere along ", kAxisNames[i],
            ": it spans ", axis.span(), ", and the input has ", axis.input, " with padding ",
            axis.pad_before, ",", axis.pad_after);
  }
  return geometry;
}

Shape StencilGeometry::OutputShape(int64_t channels) const {
  Shape shape = {batch, axes[0].output, axes[1].output, axes[2].output, channels};
  ElementCount(shape);
  return shape;
}

Range StencilGeometry::InputPlanes(Range planes) const {
  const StencilAxis& depth = axes[0];
  const auto inputs_of = [&](int64_t plane) {
    const Range reach = depth.Reach({plane % depth.output, plane % depth.output + 1});
    const int64_t entry = plane / depth.output * depth.input;
    return Range{entry + std::clamp<int64_t>(reach.begin, 0, depth.input),
                 entry + std::clamp<int64_t>(reach.end, 0, depth.input)};
  };
  const int64_t begin = inputs_of(planes.begin).begin;
  return {begin, std::max(begin, inputs_of(planes.end - 1).end)};
}

}  // namespace cuboid
