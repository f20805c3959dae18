// Convolution and pooling as plain loops in double precision. Volumes are [N, D, H, W, C].
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace cuboid::reference {

using Triple = std::array<int64_t, 3>;

struct Array5 {
  std::vector<int64_t> shape;
  std::vector<double> values;
};

struct Stencil {
  Triple strides = {1, 1, 1};
  Triple dilations = {1, 1, 1};
  Triple before = {0, 0, 0};
  Triple after = {0, 0, 0};
};

// The filter is [D, H, W, inputs of one group, outputs of all groups].
Array5 Conv(const Array5& input, const Array5& filter, const Stencil& stencil, int64_t groups);
Array5 ConvTranspose(const Array5& input, const Array5& filter, const Stencil& stencil,
                     int64_t groups, const Triple& output_padding);

enum class Pooling { kMax, kAverage, kAverageWithPadding };
Array5 Pool(const Array5& input, const Triple& size, const Stencil& stencil, Pooling pooling,
            bool ceil_mode);

}  // namespace cuboid::reference
