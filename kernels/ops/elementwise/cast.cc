#include "kernels/ops/elementwise/cast.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <type_traits>

#include "kernels/base/visit_type.h"

namespace cuboid {
namespace {

constexpr int64_t kTaskElements = int64_t{1} << 15;

template <typename T>
constexpr bool kIsHalf = !std::is_arithmetic_v<T>;

// Rounds towards the neighbour whose last bit is set, so that rounding again to 16 bits gives what
// rounding the double once would.
float RoundToOdd(double value) {
  const auto rounded = static_cast<float>(value);
  if (!std::isfinite(rounded) || rounded == value) return rounded;
  auto bits = Eigen::numext::bit_cast<uint32_t>(rounded);
  if (std::abs(rounded) > std::abs(value)) --bits;
  return Eigen::numext::bit_cast<float>(bits | 1U);
}

template <typename To, typename From>
To Convert(From value) {
  if constexpr (kIsHalf<From>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (kIsHalf<To> && std::is_same_v<From, float>) {
    return To(value);
  } else if constexpr (kIsHalf<To>) {
    return To(RoundToOdd(static_cast<double>(value)));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(value) ? To{0} : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

using ConvertRun = void (*)(const std::byte* source, std::byte* target, int64_t count);

template <typename To, typename From>
void ConvertAll(const std::byte* source, std::byte* target, int64_t count) {
  auto* to = reinterpret_cast<To*>(target);
  if constexpr (std::is_same_v<From, bool>) {
    // A client may send any byte as a BOOL, which C++ may not read as a bool.
    for (int64_t i = 0; i < count; ++i) to[i] = Convert<To>(source[i] != std::byte{0});
  } else {
    const auto* from = reinterpret_cast<const From*>(source);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = Convert<To>(from[i]);
  }
}

ConvertRun ChooseRun(DataType from, DataType to) {
  return VisitType(from, [to]<typename From>(std::type_identity<From>) {
    return VisitType(
        to, []<typename To>(std::type_identity<To>) -> ConvertRun { return ConvertAll<To, From>; });
  });
}

class CastKernel final : public PlanewiseOperator {
 public:
  CastKernel(const TensorSpec& input, DataType to)
      : PlanewiseOperator({to, input.shape}),
        convert_(ChooseRun(input.type, to)),
        input_size_(SizeOf(input.type)),
        output_size_(SizeOf(to)) {}

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 4); }

  void Run(const RunArguments& arguments) const override {
    const int64_t elements = VoxelsPerPlane(output().shape) * ChannelCount(output().shape);
    const int64_t parts = CeilDiv(elements, kTaskElements);
    ParallelForPortion(arguments, arguments.planes.size() * parts, [&](int64_t task, int) {
      const int64_t plane = arguments.planes.begin + task / parts;
      const Range part = EvenPart(elements, parts, task % parts);
      convert_(arguments.inputs[0].at<std::byte>(plane) + part.begin * input_size_,
               arguments.output.at<std::byte>(plane) + part.begin * output_size_, part.size());
    });
  }

 private:
  ConvertRun convert_;
  int64_t input_size_;
  int64_t output_size_;
};

}  // namespace

TensorSpec op::Cast::Output(Specs inputs) const { return {to, inputs[0].shape}; }

OperatorPtr op::Cast::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<CastKernel>(inputs[0], to);
}

}  // namespace cuboid
