// Where a stencil, which is a filter or a pooling window, sits on a volume: the arithmetic that
// convolution and pooling share.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "kernels/base/shape.h"

namespace cuboid {

// Depth, height, width.
using Axes3 = std::array<int64_t, 3>;

struct Padding {
  enum class Kind {
    kExplicit,   // With no amounts, this is VALID.
    kSame,       // The odd element goes at the end, as in TensorFlow.
    kSameLower,  // The odd element goes at the start.
  };

  Kind kind = Kind::kExplicit;
  Axes3 before = {0, 0, 0};
  Axes3 after = {0, 0, 0};
};

// The most that a stencil's size, a stride or a dilation may be along one axis.
inline constexpr int64_t kMaxStencilStep = int64_t{1} << 16;

// Output o takes tap k from input o * stride + k * dilation - pad_before. When transposed, it is
// input i that gives tap k to output i * stride + k * dilation - pad_before.
struct StencilAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;
  bool transposed = false;

  int64_t span() const { return (taps - 1) * dilation + 1; }
  // The inputs that some outputs may read, padding included.
  Range Reach(Range outputs) const;
};

struct StencilOptions {
  Axes3 strides = {1, 1, 1};
  Axes3 dilations = {1, 1, 1};
  Padding padding;
  // Keeps a last stencil that hangs over the end, if it starts inside the input, as PyTorch does.
  bool ceil_mode = false;
  // With SAME padding a transposed output is `strides` times the input, plus `output_padding`.
  // Explicit padding crops the output, as in PyTorch, and may be negative.
  bool transposed = false;
  Axes3 output_padding = {0, 0, 0};
};

struct StencilGeometry {
  int64_t batch = 1;
  std::array<StencilAxis, 3> axes;

  // Plans a stencil of `taps` over the volume [N, D, H, W, C]. Errors call the stencil `noun`.
  static StencilGeometry Plan(const Shape& input, const Axes3& taps, const StencilOptions& options,
                              std::string_view noun);

  Shape OutputShape(int64_t channels) const;
  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  // The input planes that a range of output planes reads.
  Range InputPlanes(Range planes) const;
};

}  // namespace cuboid
