#include "kernels/ops/elementwise/elementwise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "kernels/ops/elementwise/scalar_math.h"
#include "kernels/ops/loops/tiles.h"

namespace cuboid {
namespace {

// The output, then the inputs.
constexpr size_t kOperands = 4;
using Pointers = std::array<std::byte*, kOperands>;
using Strides = std::array<int64_t, kOperands>;  // In bytes.

struct Kernel {
  size_t arity = 0;
  void (*row)(const Pointers& at, const Strides& steps, int64_t count) = nullptr;
};

template <typename T, typename F, size_t... kInputs>
void StridedRow(const Pointers& at, const Strides& steps, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    *reinterpret_cast<T*>(at[0] + i * steps[0]) =
        F{}(*reinterpret_cast<const T*>(at[kInputs] + i * steps[kInputs])...);
  }
}

template <typename T, typename F>
void BinaryRow(const Pointers& at, const Strides& steps, int64_t count) {
  constexpr int64_t kSize = sizeof(T);
  auto* out = reinterpret_cast<T*>(at[0]);
  const auto* a = reinterpret_cast<const T*>(at[1]);
  const auto* b = reinterpret_cast<const T*>(at[2]);
  if (steps == Strides{kSize, kSize, kSize}) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = F{}(a[i], b[i]);
  } else if (steps == Strides{kSize, kSize, 0}) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = F{}(a[i], *b);
  } else if (steps == Strides{kSize, 0, kSize}) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = F{}(*a, b[i]);
  } else {
    StridedRow<T, F, 1, 2>(at, steps, count);
  }
}

template <typename T, typename F>
Kernel KernelOf(F /*function*/) {
  if constexpr (std::is_invocable_v<F, T>) {
    return {1, StridedRow<T, F, 1>};
  } else if constexpr (!std::is_invocable_v<F, T, T>) {
    return {3, StridedRow<T, F, 1, 2, 3>};
  } else if constexpr (std::is_same_v<T, float>) {
    return {2, BinaryRow<T, F>};
  } else {
    return {2, StridedRow<T, F, 1, 2>};
  }
}

template <typename T>
Kernel FloatKernel(Function function) {
  switch (function) {
    case Function::kAcos:
      return KernelOf<T>([](T a) { return std::acos(a); });
    case Function::kAcosh:
      return KernelOf<T>([](T a) { return std::acosh(a); });
    case Function::kAsin:
      return KernelOf<T>([](T a) { return std::asin(a); });
    case Function::kAsinh:
      return KernelOf<T>([](T a) { return std::asinh(a); });
    case Function::kAtan:
      return KernelOf<T>([](T a) { return std::atan(a); });
    case Function::kAtanh:
      return KernelOf<T>([](T a) { return std::atanh(a); });
    case Function::kCeil:
      return KernelOf<T>([](T a) { return std::ceil(a); });
    case Function::kCos:
      return KernelOf<T>([](T a) { return std::cos(a); });
    case Function::kCosh:
      return KernelOf<T>([](T a) { return std::cosh(a); });
    case Function::kErf:
      return KernelOf<T>([](T a) { return std::erf(a); });
    case Function::kErfc:
      return KernelOf<T>([](T a) { return std::erfc(a); });
    case Function::kExp:
      return KernelOf<T>([](T a) { return std::exp(a); });
    case Function::kExpm1:
      return KernelOf<T>([](T a) { return std::expm1(a); });
    case Function::kFloor:
      return KernelOf<T>([](T a) { return std::floor(a); });
    case Function::kLog1p:
      return KernelOf<T>([](T a) { return std::log1p(a); });
    case Function::kLog:
      return KernelOf<T>([](T a) { return std::log(a); });
    case Function::kRound:
      return KernelOf<T>([](T a) { return std::nearbyint(a); });
    case Function::kSigmoid:
      return KernelOf<T>([](T a) { return 1 / (1 + std::exp(-a)); });
    case Function::kSin:
      return KernelOf<T>([](T a) { return std::sin(a); });
    case Function::kSinh:
      return KernelOf<T>([](T a) { return std::sinh(a); });
    case Function::kSoftplus:
      return KernelOf<T>(
          [](T a) { return scalar::Max(a, T{0}) + std::log1p(std::exp(-std::abs(a))); });
    case Function::kSqrt:
      return KernelOf<T>([](T a) { return std::sqrt(a); });
    case Function::kTan:
      return KernelOf<T>([](T a) { return std::tan(a); });
    default:
      return KernelOf<T>([](T a) { return std::tanh(a); });
  }
}

template <typename T>
Kernel AnyKernel(Function function) {
  switch (function) {
    case Function::kAbs:
      // Adding zero turns -0 into 0.
      return KernelOf<T>([](T a) { return scalar::IsNegative(a) ? scalar::Neg(a) : a + 0; });
    case Function::kNeg:
      return KernelOf<T>([](T a) { return scalar::Neg(a); });
    case Function::kSign:
      return KernelOf<T>([](T a) {
        return a > 0 ? T{1} : scalar::IsNegative(a) ? scalar::Neg(T{1}) : a;
      });
    case Function::kAdd:
      return KernelOf<T>([](T a, T b) { return scalar::Add(a, b); });
    case Function::kDiv:
      return KernelOf<T>([](T a, T b) { return scalar::Div(a, b); });
    case Function::kEqual:
      return KernelOf<T>([](T a, T b) { return a == b ? T{1} : T{0}; });
    case Function::kFloorMod:
      return KernelOf<T>([](T a, T b) { return scalar::FloorMod(a, b); });
    case Function::kLess:
      return KernelOf<T>([](T a, T b) { return a < b ? T{1} : T{0}; });
    case Function::kLessOrEqual:
      return KernelOf<T>([](T a, T b) { return a <= b ? T{1} : T{0}; });
    case Function::kMax:
      return KernelOf<T>([](T a, T b) { return scalar::Max(a, b); });
    case Function::kMin:
      return KernelOf<T>([](T a, T b) { return scalar::Min(a, b); });
    case Function::kMul:
      return KernelOf<T>([](T a, T b) { return scalar::Mul(a, b); });
    case Function::kPow:
      return KernelOf<T>([](T a, T b) { return scalar::Pow(a, b); });
    case Function::kPRelu:
      return KernelOf<T>([](T a, T b) { return scalar::IsNegative(a) ? scalar::Mul(a, b) : a; });
    case Function::kSub:
      return KernelOf<T>([](T a, T b) { return scalar::Add(a, scalar::Neg(b)); });
    case Function::kTruncMod:
      return KernelOf<T>([](T a, T b) { return scalar::TruncMod(a, b); });
    default:
      return KernelOf<T>([](T a, T b, T c) { return a != 0 ? b : c; });
  }
}

// The same for signed and unsigned integers.
Kernel BitKernel(Function function) {
  using T = uint64_t;
  if (function == Function::kBitAnd) return KernelOf<T>([](T a, T b) { return a & b; });
  if (function == Function::kBitOr) return KernelOf<T>([](T a, T b) { return a | b; });
  return KernelOf<T>([](T a, T b) { return a ^ b; });
}

Kernel ChooseKernel(Function function, DataType type) {
  if (function >= Function::kBitAnd) {
    Require(type == DataType::kInt64 || type == DataType::kUint64, "only integers are supported");
    return BitKernel(function);
  }
  if (function <= Function::kTanh) {
    return VisitFloatType(
        type, [=]<typename T>(std::type_identity<T>) { return FloatKernel<T>(function); });
  }
  return VisitComputeType(
      type, [=]<typename T>(std::type_identity<T>) { return AnyKernel<T>(function); });
}

struct Axis {
  int64_t size = 1;
  Strides strides = {};
};

class ElementwiseKernel final : public PlanewiseOperator {
 public:
  ElementwiseKernel(const TensorSpec& output, std::vector<TensorSpec> inputs, Kernel kernel)
      : PlanewiseOperator(output), operands_(std::move(inputs)), kernel_(kernel) {
    operands_.insert(operands_.begin(), output);
  }

  std::optional<Range> InputPlanes(int input, Range planes) const override {
    if (PlaneCount(operands_[input + 1].shape) == PlaneCount(output().shape)) return planes;
    return std::nullopt;
  }
  bool TakesVoxelStrides() const override { return true; }

  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 16); }

  void Run(const RunArguments& arguments) const override {
    std::array<Planes, kOperands> planes = {arguments.output};
    std::copy(arguments.inputs.begin(), arguments.inputs.end(), planes.begin() + 1);
    const std::vector<Axis> axes = MergedAxes(planes);
    TileGrid grid = {.columns = axes[0].size};
    for (size_t axis = 1; axis < axes.size(); ++axis) grid.rows *= axes[axis].size;

    ForEachTile(arguments, arguments.planes, grid, [&](const Tile& tile) {
      for (int64_t row = tile.rows.begin; row < tile.rows.end;) {
        Pointers at = {};
        for (size_t k = 0; k < operands_.size(); ++k) {
          at[k] = planes[k].at<std::byte>(PlaneOf(operands_[k].shape, tile.plane)) +
                  tile.columns.begin * axes[0].strides[k];
          int64_t rest = row;
          for (size_t axis = 1; axis < axes.size(); rest /= axes[axis++].size) {
            at[k] += rest % axes[axis].size * axes[axis].strides[k];
          }
        }
        // Up to the end of the next axis, rows are a constant stride apart.
        const int64_t end = std::min(tile.rows.end, RoundUp(row + 1, axes[1].size));
        for (; row < end; ++row) {
          kernel_.row(at, axes[0].strides, tile.columns.size());
          for (size_t k = 0; k < kOperands; ++k) at[k] += axes[1].strides[k];
        }
      }
    });
  }

 private:
  int64_t PlaneOf(const Shape& operand, int64_t plane) const {
    if (operand.size() != 5) return 0;
    const int64_t depth = output().shape[1];
    return plane / depth % operand[0] * operand[1] + plane % depth % operand[1];
  }

  // The axes of a plane, the fastest first: as few as possible, but at least two.
  std::vector<Axis> MergedAxes(const std::array<Planes, kOperands>& planes) const {
    std::array<Shape, kOperands> strides;
    for (size_t k = 0; k < operands_.size(); ++k) {
      strides[k] = ByteStrides(operands_[k], planes[k].voxel_stride);
    }
    std::vector<Axis> axes;
    for (int axis = output().rank(); axis-- > FirstPlaneAxis(output().shape);) {
      Axis next = {output().shape[axis]};
      if (next.size == 1) continue;
      bool continues = !axes.empty();
      for (size_t k = 0; k < operands_.size(); ++k) {
        next.strides[k] = operands_[k].shape[axis] == 1 ? 0 : strides[k][axis];
        continues = continues && next.strides[k] == axes.back().strides[k] * axes.back().size;
      }
      if (continues) {
        axes.back().size *= next.size;
      } else {
        axes.push_back(next);
      }
    }
    axes.resize(std::max<size_t>(axes.size(), 2));
    return axes;
  }

  std::vector<TensorSpec> operands_;
  Kernel kernel_;
};

}  // namespace

Shape BroadcastShape(const Shape& a, const Shape& b) {
  Shape result = a.size() > b.size() ? a : b;
  const Shape& shorter = a.size() > b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& size = result[result.size() - shorter.size() + i];
    Require(size == shorter[i] || size == 1 || shorter[i] == 1, "the shapes ", a, " and ", b,
            " do not broadcast");
    if (size == 1) size = shorter[i];
  }
  return result;
}

TensorSpec op::Elementwise::Output(Specs inputs) const {
  TensorSpec output = inputs[0];
  const size_t arity = ChooseKernel(function, output.type).arity;
  Require(inputs.size() == arity, "the function takes ", arity, " operands");
  for (const TensorSpec& input : inputs) {
    Require(input.type == output.type && input.rank() == output.rank(),
            "the operands differ in type or rank");
    output.shape = BroadcastShape(output.shape, input.shape);
  }
  return output;
}

OperatorPtr op::Elementwise::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<ElementwiseKernel>(Output(inputs),
                                             std::vector(inputs.begin(), inputs.end()),
                                             ChooseKernel(function, inputs[0].type));
}

}  // namespace cuboid
