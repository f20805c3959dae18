// Dense row-major tensors: their description, views of someone else's memory, and an owner.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "kernels/base/data_type.h"
#include "kernels/base/memory.h"
#include "kernels/base/shape.h"

namespace cuboid {

struct TensorSpec {
  DataType type = DataType::kFp32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t elements() const { return ElementCount(shape); }
  int64_t bytes() const { return CheckedMul(elements(), SizeOf(type)); }
  bool operator==(const TensorSpec&) const = default;
};

struct ConstTensorView {
  TensorSpec spec;
  const std::byte* data = nullptr;
};

struct TensorView {
  TensorSpec spec;
  std::byte* data = nullptr;
};

class Tensor {
 public:
  // The elements start out uninitialised.
  explicit Tensor(TensorSpec spec) : spec_(std::move(spec)), buffer_(spec_.bytes()) {}

  const TensorSpec& spec() const { return spec_; }
  std::byte* data() { return buffer_.data(); }
  const std::byte* data() const { return buffer_.data(); }
  TensorView mutable_view() { return {spec_, data()}; }
  ConstTensorView view() const { return {spec_, data()}; }

  template <typename T>
  std::span<T> values() {
    return {reinterpret_cast<T*>(data()), buffer_.size() / sizeof(T)};
  }
  template <typename T>
  std::span<const T> values() const {
    return {reinterpret_cast<const T*>(data()), buffer_.size() / sizeof(T)};
  }

 private:
  TensorSpec spec_;
  Buffer buffer_;
};

}  // namespace cuboid
