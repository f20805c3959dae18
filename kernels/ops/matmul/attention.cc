#include "kernels/ops/matmul/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "kernels/simd/product_kernels.h"
#include "kernels/simd/row_kernels.h"

namespace cuboid {
namespace {

// Each task packs K and V anew, which so many queries make negligible.
constexpr int64_t kTaskQueries = 384;
// The queries whose scores exist together.
constexpr int64_t kBlockQueries = 24;

StridedMatrix MatrixAt(const MatrixView& view, const Planes& tensor, int64_t index) {
  const size_t batch_axes = view.shape.size() - 2;
  int64_t offset = view.offset;
  for (size_t axis = batch_axes; axis-- > 0; index /= view.shape[axis]) {
    offset += index % view.shape[axis] * view.steps[axis];
  }
  return {tensor.at<const float>(0) + offset, view.rows(), view.columns(), view.steps[batch_axes],
          view.steps.back()};
}

class AttentionKernel final : public Operator {
 public:
  AttentionKernel(const Machine& machine, const op::Attention& node, Specs inputs)
      : Operator(node.Output(inputs)),
        node_(node),
        products_(KernelsFor<ProductKernels>(machine.isa)),
        rows_(KernelsFor<RowKernels>(machine.isa)),
        flops_(node.Flops(inputs)),
        key_floats_(products_.PackedFloats(node.keys.rows(), node.keys.columns())),
        value_floats_(products_.PackedFloats(node.values.rows(), node.values.columns())),
        score_stride_(RoundUp(node.keys.columns(), kCacheLine / 4)) {}

  int64_t Portions(Range /*planes*/) const override { return PortionsFor(flops_ / 8); }

  int64_t ScratchBytes(int threads) const override {
    const int64_t floats = kBlockQueries * score_stride_ + key_floats_ + value_floats_;
    return CheckedMul(threads, RoundUp(floats * 4, kCacheLine));
  }

  void Run(const RunArguments& arguments) const override {
    const int64_t queries = node_.queries.rows();
    const int64_t matrices = output().elements() / queries / node_.values.columns();
    const int64_t parts = CeilDiv(queries, kTaskQueries);
    const Shape& shape = output().shape;
    const int64_t heads = shape.size() > 2 ? shape[shape.size() - 3] : 1;
    ParallelForPortion(arguments, matrices * parts, [&](int64_t task, int thread) {
      // Windows advance before heads, so that a head's bias stays in the cache.
      const int64_t turn = task / parts;
      Attend(arguments, turn % (matrices / heads) * heads + turn / (matrices / heads),
             EvenPart(queries, parts, task % parts),
             reinterpret_cast<float*>(arguments.scratch + thread * ScratchBytes(1)));
    });
  }

 private:
  void Attend(const RunArguments& arguments, int64_t matrix, Range queries, float* scores) const {
    const std::span<const Planes> inputs = arguments.inputs;
    const StridedMatrix query = MatrixAt(node_.queries, inputs[0], matrix);
    const PackedMatrix keys = products_.pack(MatrixAt(node_.keys, inputs[1], matrix), node_.scale,
                                             scores + kBlockQueries * score_stride_);
    const PackedMatrix values =
        products_.pack(MatrixAt(node_.values, inputs[2], matrix), 1, keys.data + key_floats_);
    const size_t bias_count = (inputs.size() - 3) / 2;
    for (int64_t first = queries.begin; first < queries.end; first += kBlockQueries) {
      const int64_t count = std::min(kBlockQueries, queries.end - first);
      const int64_t first_row = matrix * query.rows + first;
      products_.multiply({query.data + first * query.row_step, query.row_step}, count, keys,
                         {scores, score_stride_});
      std::array<float, kBlockQueries> factors;
      for (int64_t i = 0; i < count; ++i) {
        std::array<const float*, op::Attention::kMaxBiases> biases;
        for (size_t b = 0; b < bias_count; ++b) {
          biases[b] = inputs[3 + 2 * b].at<const float>(0) +
                      inputs[4 + 2 * b].at<const int32_t>(0)[first_row + i] * keys.columns;
        }
        float* row = scores + i * score_stride_;
        factors[i] = rows_.exponentiate(row, {biases.data(), bias_count}, keys.columns, row);
        if (node_.drops_nan && std::isnan(factors[i])) {
          std::fill_n(row, keys.columns, 0.0F);
          factors[i] = 1;
        }
      }
      float* results = arguments.output.at<float>(0) + first_row * values.columns;
      products_.multiply({scores, score_stride_}, count, values, {results, values.columns});
      for (int64_t i = 0; i < count; ++i) {
        rows_.scale(results + i * values.columns, values.columns, factors[i]);
      }
    }
  }

  op::Attention node_;
  const ProductKernels& products_;
  const RowKernels& rows_;
  double flops_;
  int64_t key_floats_;
  int64_t value_floats_;
  int64_t score_stride_;
};

}  // namespace

TensorSpec op::Attention::Output(Specs /*inputs*/) const {
  TensorSpec output = {DataType::kFp32, values.shape};
  return WithLength(output, output.rank() - 2, queries.rows());
}

OperatorPtr op::Attention::Choose(const Target& target, Specs inputs) const {
  return std::make_shared<AttentionKernel>(target.machine, *this, inputs);
}

double op::Attention::Flops(Specs /*inputs*/) const {
  return 2 * static_cast<double>(queries.rows()) *
         static_cast<double>(ElementCount(keys.shape) + ElementCount(values.shape));
}

}  // namespace cuboid
