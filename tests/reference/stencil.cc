#include "tests/reference/stencil.h"

#include <cmath>
#include <limits>

namespace cuboid::reference {
namespace {

template <typename Visit>
void ForEach(const Triple& size, const Visit& visit) {
  for (int64_t d = 0; d < size[0]; ++d) {
    for (int64_t h = 0; h < size[1]; ++h) {
      for (int64_t w = 0; w < size[2]; ++w) visit(Triple{d, h, w});
    }
  }
}

Triple Extent(const Array5& volume) { return {volume.shape[1], volume.shape[2], volume.shape[3]}; }
Triple Taps(const Array5& filter) { return {filter.shape[0], filter.shape[1], filter.shape[2]}; }

Array5 Zeros(int64_t batch, const Triple& size, int64_t channels) {
  return {{batch, size[0], size[1], size[2], channels},
          std::vector<double>(batch * size[0] * size[1] * size[2] * channels)};
}

// Where the voxel's channels start, or -1 if it is outside.
int64_t Find(const Array5& volume, int64_t n, const Triple& at) {
  for (size_t i = 0; i < 3; ++i) {
    if (at[i] < 0 || at[i] >= volume.shape[i + 1]) return -1;
    n = n * volume.shape[i + 1] + at[i];
  }
  return n * volume.shape[4];
}

Triple Under(const Stencil& stencil, const Triple& position, const Triple& tap) {
  Triple at;
  for (size_t i = 0; i < 3; ++i) {
    at[i] = position[i] * stencil.strides[i] + tap[i] * stencil.dilations[i] - stencil.before[i];
  }
  return at;
}

Triple CountPositions(const Triple& input, const Triple& taps, const Stencil& stencil, bool ceil) {
  Triple count = {0, 0, 0};
  for (size_t i = 0; i < 3; ++i) {
    const int64_t span = (taps[i] - 1) * stencil.dilations[i] + 1;
    const int64_t limit = input[i] + stencil.after[i];
    int64_t start = -stencil.before[i];
    for (; start + span <= limit; start += stencil.strides[i]) ++count[i];
    if (!ceil) continue;
    if (start - stencil.strides[i] + span < limit) {
      ++count[i];
      start += stencil.strides[i];
    }
    if (start - stencil.strides[i] >= input[i]) --count[i];
  }
  return count;
}

void AddProducts(const Array5& input, int64_t from, const Array5& filter, const Triple& tap,
                 int64_t groups, Array5& output, int64_t to) {
  if (from < 0 || to < 0) return;
  const int64_t inputs = filter.shape[3];
  const int64_t outputs = filter.shape[4];
  const int64_t first = ((tap[0] * filter.shape[1] + tap[1]) * filter.shape[2] + tap[2]) * inputs;
  for (int64_t o = 0; o < outputs; ++o) {
    const int64_t group = o / (outputs / groups);
    double sum = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      sum += input.values[from + group * inputs + i] * filter.values[(first + i) * outputs + o];
    }
    output.values[to + o] += sum;
  }
}

}  // namespace

Array5 Conv(const Array5& input, const Array5& filter, const Stencil& stencil, int64_t groups) {
  Array5 output = Zeros(input.shape[0], CountPositions(Extent(input), Taps(filter), stencil, false),
                        filter.shape[4]);
  for (int64_t n = 0; n < input.shape[0]; ++n) {
    ForEach(Extent(output), [&](const Triple& position) {
      ForEach(Taps(filter), [&](const Triple& tap) {
        AddProducts(input, Find(input, n, Under(stencil, position, tap)), filter, tap, groups,
                    output, Find(output, n, position));
      });
    });
  }
  return output;
}

Array5 ConvTranspose(const Array5& input, const Array5& filter, const Stencil& stencil,
                     int64_t groups, const Triple& output_padding) {
  Triple size;
  for (size_t i = 0; i < 3; ++i) {
    size[i] = (input.shape[i + 1] - 1) * stencil.strides[i] +
              (filter.shape[i] - 1) * stencil.dilations[i] + 1 - stencil.before[i] -
              stencil.after[i] + output_padding[i];
  }
  Array5 output = Zeros(input.shape[0], size, filter.shape[4]);
  for (int64_t n = 0; n < input.shape[0]; ++n) {
    ForEach(Extent(input), [&](const Triple& position) {
      ForEach(Taps(filter), [&](const Triple& tap) {
        AddProducts(input, Find(input, n, position), filter, tap, groups, output,
                    Find(output, n, Under(stencil, position, tap)));
      });
    });
  }
  return output;
}

Array5 Pool(const Array5& input, const Triple& size, const Stencil& stencil, Pooling pooling,
            bool ceil_mode) {
  const int64_t channels = input.shape[4];
  Array5 output =
      Zeros(input.shape[0], CountPositions(Extent(input), size, stencil, ceil_mode), channels);
  for (int64_t index = 0; index < input.shape[0] * channels; ++index) {
    const int64_t n = index / channels;
    const int64_t c = index % channels;
    ForEach(Extent(output), [&](const Triple& position) {
      double largest = -std::numeric_limits<double>::infinity();
      double sum = 0;
      double inside = 0;
      double padded = 0;
      ForEach(size, [&](const Triple& tap) {
        const Triple at = Under(stencil, position, tap);
        bool on_padding = true;
        for (size_t i = 0; i < 3; ++i) on_padding &= at[i] < input.shape[i + 1] + stencil.after[i];
        padded += on_padding ? 1 : 0;
        const int64_t from = Find(input, n, at);
        if (from < 0) return;
        const double value = input.values[from + c];
        if (std::isnan(value) || value > largest) largest = value;
        sum += value;
        ++inside;
      });
      output.values[Find(output, n, position) + c] =
          pooling == Pooling::kMax ? largest
                                   : sum / (pooling == Pooling::kAverage ? inside : padded);
    });
  }
  return output;
}

}  // namespace cuboid::reference
