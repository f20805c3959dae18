// softmax(scale * Q K + biases) V in FP32, for a few queries at a time, so that the whole matrix of
// scores never exists.
#pragma once

#include <cstdint>

#include "kernels/ops/description.h"

namespace cuboid {

// A batch of matrices somewhere in a dense tensor, as slices and transposes of it leave them.
struct MatrixView {
  int64_t offset = 0;
  // The last two axes are the rows and the columns. Steps are in elements.
  Shape shape;
  Shape steps;

  int64_t rows() const { return shape[shape.size() - 2]; }
  int64_t columns() const { return shape.back(); }
};

namespace op {

// Inputs: the tensors that hold Q, K and V, and then two for each bias: a tensor of rows with a
// value for each key, and the INT32 number of the row for each query of each matrix.
struct Attention {
  static constexpr std::string_view kKind = "Attention";
  static constexpr size_t kMaxBiases = 4;
  // They have equally many matrices, none of them empty. A query's elements abut.
  MatrixView queries;
  MatrixView keys;  // A key is a column.
  MatrixView values;
  float scale = 1;
  // Whether weights that are NaN, as for a query whose mask hides every key, count as zero.
  bool drops_nan = false;

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
  double Flops(Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
