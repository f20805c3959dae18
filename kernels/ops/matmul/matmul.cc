#include "kernels/ops/matmul/matmul.h"

#include <Eigen/Core>
#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/ops/elementwise/elementwise.h"
#include "kernels/ops/loops/tiles.h"

namespace cuboid {
namespace {

// A task multiplies blocks of these sizes, small enough for Eigen to pack them on the stack.
constexpr int64_t kBlockRows = 64;
constexpr int64_t kBlockColumns = 64;
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kLongDepth = 16 * kBlockDepth;

Shape BatchShape(const Shape& matrices) { return {matrices.begin(), matrices.end() - 2}; }

template <typename T>
class MatMulKernel final : public Operator {
 public:
  MatMulKernel(TensorSpec output, const Shape& a, const Shape& b, bool transpose_b)
      : Operator(std::move(output)),
        batch_(BatchShape(this->output().shape)),
        a_batch_(BatchShape(a)),
        b_batch_(BatchShape(b)),
        rows_(a[a.size() - 2]),
        depth_(a.back()),
        columns_(this->output().shape.back()),
        transpose_b_(transpose_b) {}

  int64_t Portions(Range planes) const override {
    return PortionsByElements(planes, 1 + static_cast<double>(depth_) / 2);
  }

  void Run(const RunArguments& arguments) const override {
    using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
    const int64_t across = CeilDiv(columns_, kBlockColumns);
    const int64_t blocks = across * CeilDiv(rows_, kBlockRows);
    ParallelForPortion(arguments, ElementCount(batch_) * blocks, [&](int64_t task, int) {
      const int64_t matrix = task / blocks;
      const int64_t row = task % blocks / across * kBlockRows;
      const int64_t column = task % across * kBlockColumns;
      const int64_t height = std::min(kBlockRows, rows_ - row);
      const int64_t width = std::min(kBlockColumns, columns_ - column);
      Eigen::Map<Matrix> c(arguments.output.at<T>(0) + matrix * rows_ * columns_, rows_, columns_);
      auto block = c.block(row, column, height, width);
      block.setZero();
      // FP32 would lose the last of very many partial products, so FP64 takes them over.
      const bool is_long = depth_ > kLongDepth;
      Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor, kBlockRows,
                    kBlockColumns>
          total;
      if (is_long) total.setZero(height, width);
      for (int64_t k = 0; k < depth_; k += kBlockDepth) {
        const int64_t depth = std::min(kBlockDepth, depth_ - k);
        const T* a = arguments.inputs[0].at<T>(0) + Index(a_batch_, matrix) * rows_ * depth_;
        const T* b = arguments.inputs[1].at<T>(0) + Index(b_batch_, matrix) * depth_ * columns_;
        const Eigen::Map<const Matrix> left(a, rows_, depth_);
        if (transpose_b_) {
          const Eigen::Map<const Matrix> right(b, columns_, depth_);
          block.noalias() +=
              left.block(row, k, height, depth) * right.block(column, k, width, depth).transpose();
        } else {
          const Eigen::Map<const Matrix> right(b, depth_, columns_);
          block.noalias() +=
              left.block(row, k, height, depth) * right.block(k, column, depth, width);
        }
        if (!is_long) continue;
        total += block.template cast<double>();
        block.setZero();
      }
      if (is_long) block = total.cast<T>();
    });
  }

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
  int64_t rows_;
  int64_t depth_;
  int64_t columns_;
  bool transpose_b_;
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

OperatorPtr op::MatMul::Choose(const Target& /*target*/, Specs inputs) const {
  return VisitFloatType(inputs[0].type, [&]<typename T>(std::type_identity<T>) -> OperatorPtr {
    return std::make_shared<MatMulKernel<T>>(Output(inputs), inputs[0].shape, inputs[1].shape,
                                             transpose_b);
  });
}

double op::MatMul::Flops(Specs inputs) const {
  return 2 * static_cast<double>(Output(inputs).elements()) *
         static_cast<double>(inputs[0].shape.back());
}

}  // namespace cuboid
