// Moves a box between its packed form in a message and its place in a strided array.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/box.h"

namespace cuboid::client {

// All strides are in bytes, and no pointer needs to be aligned.
int64_t ByteOffset(const Box& box, const Shape& strides);
void PackBox(const std::byte* array, const Shape& strides, const Box& box, int64_t element_size,
             std::byte* packed);
void UnpackBox(const std::byte* packed, const Box& box, int64_t element_size, std::byte* array,
               const Shape& strides);

// How many of the box's first bytes lie in the array just as they do when packed.
int64_t RunBytes(const Shape& box_shape, const Shape& strides, int64_t element_size);

}  // namespace cuboid::client
