// Resize: an index map for the nearest neighbour, and otherwise one filter for each axis.
#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/ops/resize/resize.h"
#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

// In the order of the attributes' choices.
enum class Mode { kNearest, kLinear, kCubic };
enum class AspectRatio { kStretch, kNotLarger, kNotSmaller };

int64_t WholeLength(double length) {
  Require(length >= 0 && length <= static_cast<double>(kMaxSize), "a resized length of ", length,
          " is not possible");
  return static_cast<int64_t>(length);
}

void ApplyScales(const std::vector<double>& scales, const std::vector<ResizeAxis*>& axes) {
  Require(scales.size() == axes.size(), "there must be one scale for each axis");
  for (size_t i = 0; i < axes.size(); ++i) {
    Require(scales[i] > 0, "the scales ", scales, " must be positive");
    axes[i]->scale = scales[i];
    // The scale is a float, so 0.7 times 10 has to be rounded as one to give 7.
    const double length = scales[i] * static_cast<double>(axes[i]->input);
    axes[i]->output = WholeLength(length < 0x1p24 ? static_cast<float>(length) : length);
  }
}

void ApplySizes(const Shape& sizes, AspectRatio policy, const std::vector<ResizeAxis*>& axes) {
  Require(sizes.size() == axes.size(), "there must be one size for each axis");
  std::vector<double> scales;
  for (size_t i = 0; i < axes.size(); ++i) {
    axes[i]->output = WholeLength(static_cast<double>(sizes[i]));
    if (axes[i]->input > 0 && sizes[i] > 0) {
      axes[i]->scale = static_cast<double>(sizes[i]) / static_cast<double>(axes[i]->input);
    }
    scales.push_back(axes[i]->scale);
  }
  if (policy == AspectRatio::kStretch) return;
  const auto [smallest, largest] = std::minmax_element(scales.begin(), scales.end());
  for (ResizeAxis* axis : axes) {
    axis->scale = policy == AspectRatio::kNotLarger ? *smallest : *largest;
    axis->output = WholeLength(std::round(axis->scale * static_cast<double>(axis->input)));
  }
}

std::vector<ResizeAxis> Geometry(const BoundNode& call) {
  const Value& x = call[0];
  std::vector<ResizeAxis> axes;
  for (const int64_t length : x.shape) axes.push_back({length, length});
  AxisOrder listed = AxesOf(call.Get<Shape>("axes"), x.rank());
  if (listed.empty()) listed = IdentityOrder(x.shape.size());

  const auto coordinates =
      static_cast<ResizeAxis::Coordinates>(call.Choice("coordinate_transformation_mode"));
  const bool crops = coordinates == ResizeAxis::Coordinates::kTfCropAndResize;
  const std::vector<double> region = crops ? call.Numbers(1) : std::vector<double>();
  Require(!crops || region.size() == 2 * listed.size(),
          "the region of interest must have a start and an end for each axis");
  std::vector<ResizeAxis*> resized;
  for (size_t i = 0; i < listed.size(); ++i) {
    ResizeAxis& axis = *resized.emplace_back(&axes[listed[i]]);
    axis.coordinates = coordinates;
    if (!crops) continue;
    axis.crop_begin = region[i];
    axis.crop_end = region[listed.size() + i];
  }

  const std::vector<double> scales = call.Numbers(2);
  const Shape sizes = call.Integers(3);
  Require(scales.empty() != sizes.empty(), "it needs either scales or sizes");
  if (sizes.empty()) {
    ApplyScales(scales, resized);
  } else {
    ApplySizes(sizes, static_cast<AspectRatio>(call.Choice("keep_aspect_ratio_policy")), resized);
  }
  return axes;
}

Values Resize(const BoundNode& call) {
  Builder& builder = call.builder;
  const Value& x = call[0];
  const std::vector<ResizeAxis> axes = Geometry(call);
  const auto mode = static_cast<Mode>(call.Choice("mode"));
  const float fill = call.Get("extrapolation_value", 0.0F);
  if (mode == Mode::kNearest) {
    Require(!call.Flag("antialias"),
            "the attribute 'antialias' needs the mode 'linear' or 'cubic'");
    std::vector<AxisMap> maps;
    for (const ResizeAxis& axis : axes) {
      maps.push_back(NearestMap(axis, static_cast<Rounding>(call.Choice("nearest_mode"))));
    }
    const ConstantPtr element = builder.Read(builder.Scalar(x.type, fill), x.type);
    return {builder.Remap(x, maps, element->values<std::byte>())};
  }

  Require(IsFloat(x.type), "only the mode 'nearest' is supported for ", x.type);
  const Interpolation interpolation = {mode == Mode::kCubic, call.Get("cubic_coeff_a", -0.75F),
                                       call.Flag("antialias"), call.Flag("exclude_outside"), fill};
  Value result = builder.Settled(builder.Cast(x, ComputeType(x.type)));
  // The fastest axis in memory has the shortest vectors, so its turn is when the tensor is
  // smallest: last of those that shrink, or first of those that grow.
  AxisOrder turns = result.order;
  const auto grows = std::stable_partition(
      turns.begin(), turns.end(), [&](int axis) { return axes[axis].output < axes[axis].input; });
  std::reverse(grows, turns.end());
  for (const int axis : turns) {
    if (axes[axis].IsIdentity()) continue;
    result = builder.AlongAxis(result, op::Interpolate{axis, axes[axis], interpolation});
  }
  return {builder.Cast(result, x.type)};
}

}  // namespace

template <>
Rules RulesIn<"resize">() {
  using enum AttributeRule::Kind;
  return {
      {"Resize",
       "Tsss",
       Resize,
       {{"antialias"},
        {"axes", kIntegers},
        // In the order of ResizeAxis::Coordinates.
        {"coordinate_transformation_mode",
         kText,
         {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
          "tf_half_pixel_for_nn", "tf_crop_and_resize"}},
        {"cubic_coeff_a", kNumber},
        {"exclude_outside"},
        {"extrapolation_value", kNumber},
        {"keep_aspect_ratio_policy", kText, {"stretch", "not_larger", "not_smaller"}},
        {"mode", kText, {"nearest", "linear", "cubic"}},
        // In the order of Rounding.
        {"nearest_mode", kText, {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}}}}};
}

}  // namespace cuboid::importer
