// Says what a node of a graph computes, without saying how.
//
// Each kind of node is a plain struct of attributes, declared in namespace `op` beside its kernels:
//
//   struct Softmax {
//     static constexpr std::string_view kKind = "Softmax";
//     int axis = 0;
//     // Checks the inputs, and throws INVALID_ARGUMENT if they do not fit.
//     TensorSpec Output(Specs inputs) const;
//     // Picks the kernel. Compile calls it, once all rewrites are done.
//     OperatorPtr Choose(const Target& target, Specs inputs) const;
//   };
//
// It may also have `Flops` and `Source`, which are explained below. A Description holds any such
// struct, so a new kind needs no entry in a central list.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/ops/operator.h"
#include "kernels/simd/isa.h"

namespace cuboid {

using Specs = std::span<const TensorSpec>;

// kFast allows algorithms that keep only two or three digits of a result.
enum class Precision { kExact, kFast };

// All that the choice of a kernel depends on, besides the node and its shapes.
struct Target {
  Machine machine;
  // The largest team that will run it.
  int threads = 1;
  // For a node that holds a subgraph. Other kernels offer their savings through Operator::Leaner.
  int64_t memory_budget = std::numeric_limits<int64_t>::max();
  // Rules out Winograd's algorithm for every convolution.
  bool direct_convolution = false;
  Precision precision = Precision::kExact;
};

// Element i along some axis of a result lies at start + i * step along `axis` of the first input.
struct AxisSource {
  int axis = 0;
  double start = 0;
  double step = 1;
};

// Immutable, and cheap to copy.
class Description {
 public:
  template <typename Attributes>
  requires requires { Attributes::kKind; }
  Description(Attributes attributes)
      : held_(std::make_shared<const Held<Attributes>>(std::move(attributes))) {}

  std::string_view kind() const { return held_->kind(); }
  // The attributes, or null for a node of another kind.
  template <typename Attributes>
  const Attributes* As() const {
    const auto* held = dynamic_cast<const Held<Attributes>*>(held_.get());
    return held ? &held->attributes : nullptr;
  }

  TensorSpec Output(Specs inputs) const { return held_->Output(inputs); }
  // Null for a kind that computes nothing, such as a reshape.
  SlabProducerPtr Choose(const Target& target, Specs inputs) const {
    return held_->Choose(target, inputs);
  }
  // What the plain algorithm would need, for the profile. Zero unless the kind says.
  double Flops(Specs inputs) const { return held_->Flops(inputs); }
  // Where an axis of the result lies. Nothing unless the kind moves elements along it.
  std::optional<AxisSource> Source(int axis, Specs inputs) const {
    return held_->Source(axis, inputs);
  }

 private:
  struct Any {
    virtual ~Any() = default;
    virtual std::string_view kind() const = 0;
    virtual TensorSpec Output(Specs inputs) const = 0;
    virtual SlabProducerPtr Choose(const Target& target, Specs inputs) const = 0;
    virtual double Flops(Specs inputs) const = 0;
    virtual std::optional<AxisSource> Source(int axis, Specs inputs) const = 0;
  };

  template <typename Attributes>
  struct Held final : Any {
    explicit Held(Attributes given) : attributes(std::move(given)) {}

    std::string_view kind() const override { return Attributes::kKind; }
    TensorSpec Output(Specs inputs) const override { return attributes.Output(inputs); }
    SlabProducerPtr Choose(const Target& target, Specs inputs) const override {
      if constexpr (requires { &Attributes::Choose; }) return attributes.Choose(target, inputs);
      return nullptr;
    }
    double Flops(Specs inputs) const override {
      if constexpr (requires { &Attributes::Flops; }) return attributes.Flops(inputs);
      return 0;
    }
    std::optional<AxisSource> Source(int axis, Specs inputs) const override {
      if constexpr (requires { &Attributes::Source; }) return attributes.Source(axis, inputs);
      return std::nullopt;
    }

    Attributes attributes;
  };

  std::shared_ptr<const Any> held_;
};

// `spec` with another length along one axis. Throws INVALID_ARGUMENT if there is no such axis.
inline TensorSpec WithLength(TensorSpec spec, int axis, int64_t length) {
  Require(axis >= 0 && axis < spec.rank(), "the shape ", spec.shape, " has no axis ", axis);
  spec.shape[axis] = length;
  return spec;
}

}  // namespace cuboid
