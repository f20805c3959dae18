// Cuboid's engine as a C++ library: plan an operator once for a shape, then run it many times on
// your own memory. Tensors are dense and row-major. Every failure is a cuboid::Error.
//
// The public interface is this header and eigen.h, with the types that their signatures name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <variant>

#include "kernels/base/layout.h"
#include "kernels/base/status.h"
#include "kernels/base/tensor.h"
#include "kernels/ops/stencil/geometry.h"
#include "kernels/simd/isa.h"

namespace cuboid {

struct Runtime {
  // 0 for OpenMP's default. Results do not depend on it.
  int threads = 0;
  // The fastest that the CPU has, unless given.
  std::optional<Isa> isa;
};

// A planned operator. It is cheap to copy, and may run on several threads at once. It keeps its
// packed weights and its working memory from one run to the next.
class Operation {
 public:
  struct State;
  explicit Operation(std::shared_ptr<const State> state);

  const TensorSpec& input() const;
  const TensorSpec& output() const;

  // The tensors must be as planned, aligned to their element size, and must not overlap.
  void Run(const ConstTensorView& input, const TensorView& output) const;
  Tensor Run(const ConstTensorView& input) const;

 private:
  std::shared_ptr<const State> state_;
};

struct Conv3dOptions {
  Axes3 strides = {1, 1, 1};
  Axes3 dilations = {1, 1, 1};
  Padding padding = {Padding::Kind::kSame};
  int64_t groups = 1;
  Format data_format = Format::kNhwc;
  Format filter_format = Format::kHwio;
  bool relu = false;
  // Rules out Winograd's algorithm.
  bool direct = false;
  // For a transposed convolution only.
  Axes3 output_padding = {0, 0, 0};
  // As the parameter precision=fast: keeps only two or three digits.
  bool fast = false;
};

// The weights are copied, so they need not outlive the call. The first run packs them.
Operation PlanConv3d(const TensorSpec& input, const ConstTensorView& filter,
                     const std::optional<ConstTensorView>& bias = {},
                     const Conv3dOptions& options = {}, const Runtime& runtime = {});
Operation PlanConv3dTranspose(const TensorSpec& input, const ConstTensorView& filter,
                              const std::optional<ConstTensorView>& bias = {},
                              const Conv3dOptions& options = {}, const Runtime& runtime = {});

struct Pool3dOptions {
  Axes3 window = {1, 1, 1};
  // The window, unless given.
  std::optional<Axes3> strides;
  Padding padding;
  bool ceil_mode = false;
  // For the average only.
  bool count_include_pad = false;
  Format data_format = Format::kNhwc;
};

Operation PlanMaxPool3d(const TensorSpec& input, const Pool3dOptions& options,
                        const Runtime& runtime = {});
Operation PlanAvgPool3d(const TensorSpec& input, const Pool3dOptions& options,
                        const Runtime& runtime = {});

// An empty `perm` reverses the axes. Negative entries count from the end.
Operation PlanTranspose(const TensorSpec& input, const Shape& perm = {},
                        const Runtime& runtime = {});

using PadValue = std::variant<int64_t, uint64_t, double>;

// `paddings` and `crops` hold a before and an after for each entry of `block_shape`, or nothing.
Operation PlanSpaceToBatch(const TensorSpec& input, const Shape& block_shape,
                           const Shape& paddings = {}, PadValue pad_value = {},
                           const Runtime& runtime = {});
Operation PlanBatchToSpace(const TensorSpec& input, const Shape& block_shape,
                           const Shape& crops = {}, const Runtime& runtime = {});

Operation PlanConvertLayout(const TensorSpec& input, Format from, Format to,
                            int64_t vector_width = 4, const Runtime& runtime = {});

}  // namespace cuboid
