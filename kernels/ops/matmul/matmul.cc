#include "kernels/ops/matmul/matmul.h"

#include <Eigen/Core>
#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/ops/elementwise/elementwise.h"
#include "kernels/ops/loops/tiles.h"
#include "kernels/simd/product_kernels.h"

namespace cuboid {
namespace {

// FP32 would lose the last of very many partial products, so FP64 takes a longer sum over.
constexpr int64_t kLongDepth = 4096;

Shape BatchShape(const Shape& matrices) { return {matrices.begin(), matrices.end() - 2}; }

// Cuts the products into blocks of results, one for each task.
class MatMulKernel : public Operator {
 public:
  MatMulKernel(const op::MatMul& node, Specs inputs)
      : Operator(node.Output(inputs)),
        rows_(output().shape[output().rank() - 2]),
        depth_(inputs[0].shape.back()),
        columns_(output().shape.back()),
        transpose_b_(node.transpose_b),
        batch_(BatchShape(output().shape)),
        a_batch_(BatchShape(inputs[0].shape)),
        b_batch_(BatchShape(inputs[1].shape)) {}

  int64_t Portions(Range planes) const override {
    return PortionsByElements(planes, 1 + static_cast<double>(depth_) / 2);
  }

 protected:
  static constexpr int64_t kBlockColumns = 64;

  // Calls body(a, b, c, rows, columns, thread), where the first three are whole matrices.
  template <typename T, typename Body>
  void ForEachBlock(const RunArguments& arguments, int64_t block_rows, const Body& body) const {
    const int64_t across = CeilDiv(columns_, kBlockColumns);
    const int64_t blocks = across * CeilDiv(rows_, block_rows);
    ParallelForPortion(arguments, ElementCount(batch_) * blocks, [&](int64_t task, int thread) {
      const int64_t matrix = task / blocks;
      const int64_t row = task % blocks / across * block_rows;
      const int64_t column = task % across * kBlockColumns;
      body(arguments.inputs[0].at<const T>(0) + Index(a_batch_, matrix) * rows_ * depth_,
           arguments.inputs[1].at<const T>(0) + Index(b_batch_, matrix) * depth_ * columns_,
           arguments.output.at<T>(0) + matrix * rows_ * columns_,
           Range{row, std::min(row + block_rows, rows_)},
           Range{column, std::min(column + kBlockColumns, columns_)}, thread);
    });
  }

  const int64_t rows_;
  const int64_t depth_;
  const int64_t columns_;
  const bool transpose_b_;

 private:
  // Which of an operand's matrices goes into a matrix of the output.
  int64_t Index(const Shape& operand, int64_t matrix) const {
    int64_t index = 0;
    int64_t stride = 1;
    for (size_t back = 1; back <= operand.size(); ++back) {
      const int64_t size = operand[operand.size() - back];
      index += matrix % size * stride;
      stride *= size;
      matrix /= batch_[batch_.size() - back];
    }
    return index;
  }

  Shape batch_;
  Shape a_batch_;
  Shape b_batch_;
};

class VectorMatMul final : public MatMulKernel {
 public:
  VectorMatMul(const Machine& machine, const op::MatMul& node, Specs inputs)
      : MatMulKernel(node, inputs), kernels_(KernelsFor<ProductKernels>(machine.isa)) {}

  int64_t ScratchBytes(int threads) const override {
    return threads * RoundUp(kernels_.PackedFloats(depth_, kBlockColumns) * 4, kCacheLine);
  }

  void Run(const RunArguments& arguments) const override {
    constexpr int64_t kBlockRows = 384;
    const int64_t row_step = transpose_b_ ? 1 : columns_;
    const int64_t column_step = transpose_b_ ? depth_ : 1;
    ForEachBlock<float>(
        arguments, kBlockRows,
        [&](const float* a, const float* b, float* c, Range rows, Range columns, int thread) {
          const PackedMatrix right = kernels_.pack(
              {b + columns.begin * column_step, depth_, columns.size(), row_step, column_step}, 1,
              reinterpret_cast<float*>(arguments.scratch + thread * ScratchBytes(1)));
          kernels_.multiply({a + rows.begin * depth_, depth_}, rows.size(), right,
                            {c + rows.begin * columns_ + columns.begin, columns_});
        });
  }

 private:
  const ProductKernels& kernels_;
};

// Computes in FP64, in blocks that are small enough for the stack.
template <typename T>
class PreciseMatMul final : public MatMulKernel {
 public:
  using MatMulKernel::MatMulKernel;

  void Run(const RunArguments& arguments) const override {
    using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
    constexpr int64_t kSide = kBlockColumns;
    using Block =
        Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor, kSide, kSide>;
    ForEachBlock<T>(
        arguments, kSide, [&](const T* a, const T* b, T* c, Range rows, Range columns, int) {
          const auto part = [](const T* data, int64_t stride, Range down, Range across) -> Block {
            return Eigen::Map<const Matrix, 0, Eigen::OuterStride<>>(
                       data + down.begin * stride + across.begin, down.size(), across.size(),
                       stride)
                .template cast<double>();
          };
          Block total = Block::Zero(rows.size(), columns.size());
          for (int64_t first = 0; first < depth_; first += kSide) {
            const Range ks = {first, std::min(first + kSide, depth_)};
            const Block right = transpose_b_ ? Block(part(b, depth_, columns, ks).transpose())
                                             : part(b, columns_, ks, columns);
            total.noalias() += part(a, depth_, rows, ks) * right;
          }
          Eigen::Map<Matrix>(c, rows_, columns_)
              .block(rows.begin, columns.begin, rows.size(), columns.size()) = total.cast<T>();
        });
  }
};

}  // namespace

TensorSpec op::MatMul::Output(Specs inputs) const {
  const TensorSpec& a = inputs[0];
  const TensorSpec& b = inputs[1];
  Require(a.type == b.type && a.rank() >= 2 && b.rank() >= 2,
          "the factors must be matrices of one type");
  Require(IsFloat(a.type), "only floating-point types are supported");
  const int64_t depth = b.shape[b.rank() - (transpose_b ? 1 : 2)];
  Require(a.shape.back() == depth, "rows of length ", a.shape.back(),
          " cannot be multiplied by columns of length ", depth);
  TensorSpec output = {a.type, BroadcastShape(BatchShape(a.shape), BatchShape(b.shape))};
  output.shape.push_back(a.shape[a.rank() - 2]);
  output.shape.push_back(b.shape[b.rank() - (transpose_b ? 2 : 1)]);
  return output;
}

OperatorPtr op::MatMul::Choose(const Target& target, Specs inputs) const {
  const int64_t depth = inputs[0].shape.back();
  if (inputs[0].type == DataType::kFp32 && depth > 0 && depth <= kLongDepth) {
    return std::make_shared<VectorMatMul>(target.machine, *this, inputs);
  }
  return VisitFloatType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<PreciseMatMul<T>>(*this, inputs);
  });
}

double op::MatMul::Flops(Specs inputs) const {
  return 2 * static_cast<double>(Output(inputs).elements()) *
         static_cast<double>(inputs[0].shape.back());
}

}  // namespace cuboid
