// Data movement one element at a time, straight from the definitions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kernels/base/tensor.h"

namespace cuboid::reference {

// Strides are in elements of `size` bytes.
void CopyElements(int64_t size, const Shape& shape, const std::byte* source,
                  const Shape& source_strides, std::byte* target, const Shape& target_strides);

Tensor Transpose(const Tensor& input, const AxisOrder& perm);

// `padding` is one element.
Tensor SpaceToBatch(const Tensor& input, const Shape& blocks, const Shape& paddings,
                    const std::byte* padding);

// Lays out a tensor [N, spatial..., C] or [O, spatial..., I] in the named format.
Tensor InFormat(const Tensor& input, std::string_view format, int64_t vector_width);

}  // namespace cuboid::reference
