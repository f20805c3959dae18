#include "kernels/ops/strided_copy.h"

#include <cstring>

namespace cuboid {

void Copy(const Machine& /*machine*/, const Team& team, const StridedCopy& copy,
          const std::byte* source, std::byte* target) {
  ParallelFor(team, ElementCount(copy.shape), [&](int64_t index, int) {
    int64_t from = 0;
    int64_t to = 0;
    for (size_t axis = copy.shape.size(); axis-- > 0; index /= copy.shape[axis]) {
      from += index % copy.shape[axis] * copy.source_strides[axis];
      to += index % copy.shape[axis] * copy.target_strides[axis];
    }
    std::memcpy(target + to * copy.element_size, source + from * copy.element_size,
                copy.element_size);
  });
}

}  // namespace cuboid
