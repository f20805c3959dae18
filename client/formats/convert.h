// Converts runs of packed elements between types.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/data_type.h"

namespace cuboid::client {

// value = stored * slope + intercept.
struct Scaling {
  double slope = 1;
  double intercept = 0;

  bool operator==(const Scaling&) const = default;
};

// Floats are rounded. Throws INVALID_ARGUMENT for a value that an integer type cannot hold exactly.
void Convert(const std::byte* from, DataType from_type, std::byte* to, DataType to_type,
             int64_t count, Scaling scaling = {});

void SwapBytes(std::byte* elements, int64_t element_size, int64_t count);

}  // namespace cuboid::client
