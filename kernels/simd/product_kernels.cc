#include "kernels/simd/product_kernels.h"

#include "kernels/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace cuboid::HWY_NAMESPACE {
namespace {

constexpr int kPanelColumns = 2 * kLanes;
constexpr int kRows = kRegisters == 32 ? 8 : 6;
// Longer sums go in parts, which keeps them accurate and a part's panel in the first-level cache.
constexpr int64_t kPartDepth = 192;

PackedMatrix Pack(const StridedMatrix& matrix, float factor, float* to) {
  const PackedMatrix packed = {to, matrix.rows, matrix.columns};
  for (int64_t first = 0; first < matrix.columns; first += kPanelColumns) {
    const int64_t columns = std::min<int64_t>(kPanelColumns, matrix.columns - first);
    for (int64_t row = 0; row < matrix.rows; ++row, to += kPanelColumns) {
      const float* from = matrix.data + row * matrix.row_step + first * matrix.column_step;
      if (matrix.column_step == 1 && columns == kPanelColumns) {
        StoreVector(LoadVector(from) * Splat(factor), to);
        StoreVector(LoadVector(from + kLanes) * Splat(factor), to + kLanes);
        continue;
      }
      for (int64_t c = 0; c < columns; ++c) to[c] = from[c * matrix.column_step] * factor;
      std::fill(to + columns, to + kPanelColumns, 0.0F);
    }
  }
  return packed;
}

// Some rows by one part of one panel. `lanes` are those of the last vector.
template <int kVectors, bool kAdds>
HWY_NOINLINE void MultiplyPanel(Voxels<const float> left, int64_t rows, const float* panel,
                                int64_t depth, Voxels<float> result, int64_t lanes) {
  for (int64_t first = 0; first < rows; first += kRows) {
    // The last tile repeats its last row.
    const float* inputs[kRows];
    CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
      inputs[m] = left.data + std::min(first + m, rows - 1) * left.stride;
    }
    Vector sum[kRows][kVectors];
    Clear(sum);
    const float* weights = panel;
    int64_t k = 0;
    do {
      Vector w[kVectors];
      CUBOID_UNROLL for (int64_t v = 0; v < kVectors; ++v) w[v] = LoadVector(weights + v * kLanes);
      CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
        const Vector x = Splat(inputs[m][Opaque(k)]);
        CUBOID_UNROLL for (int v = 0; v < kVectors; ++v) sum[m][v] = hn::MulAdd(x, w[v], sum[m][v]);
      }
      weights += kPanelColumns;
    } while (++k < depth);
    CUBOID_UNROLL for (int m = 0; m < kRows; ++m) {
      if (first + m == rows) break;
      float* to = result.data + (first + m) * result.stride;
      CUBOID_UNROLL for (int v = 0; v < kVectors; ++v, to += kLanes) {
        if (v + 1 < kVectors || lanes == kLanes) {
          StoreVector(kAdds ? sum[m][v] + LoadVector(to) : sum[m][v], to);
        } else {
          StoreFirst(kAdds ? sum[m][v] + LoadFirst(to, lanes) : sum[m][v], to, lanes);
        }
      }
    }
  }
}

void Multiply(Voxels<const float> left, int64_t rows, const PackedMatrix& right,
              Voxels<float> result) {
  for (int64_t k = 0; k < right.rows; k += kPartDepth) {
    for (int64_t first = 0; first < right.columns; first += kPanelColumns) {
      const int64_t columns = std::min<int64_t>(kPanelColumns, right.columns - first);
      const auto panel = columns > kLanes
                             ? (k == 0 ? MultiplyPanel<2, false> : MultiplyPanel<2, true>)
                             : (k == 0 ? MultiplyPanel<1, false> : MultiplyPanel<1, true>);
      panel({left.data + k, left.stride}, rows, right.data + first * right.rows + k * kPanelColumns,
            std::min(kPartDepth, right.rows - k), {result.data + first, result.stride},
            (columns - 1) % kLanes + 1);
    }
  }
}

}  // namespace
}  // namespace cuboid::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace cuboid {

template <>
const ProductKernels& ProductKernels::Compiled<kCompiledIsa>() {
  using namespace HWY_NAMESPACE;
  static constexpr ProductKernels kKernels = {kPanelColumns, kRows, Pack, Multiply};
  return kKernels;
}

}  // namespace cuboid
