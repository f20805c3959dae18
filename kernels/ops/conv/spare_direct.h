// Direct convolution in FP32, for the few voxels that a faster algorithm cannot compute because an
// input is not finite. Its filter is packed when one first needs it, so those pages are seldom
// touched, and take no memory until they are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "kernels/ops/conv/direct.h"

namespace cuboid {

class SpareDirect {
 public:
  // Its filter follows the `offset` bytes of the faster algorithm's.
  SpareDirect(const Machine& machine, const ConvProblem& problem, int64_t offset)
      : direct_(PlanDirect(machine, problem)), offset_(offset) {}

  const std::shared_ptr<const StencilOperator>& op() const { return direct_; }

  // Of both filters.
  Packing PackingAfter(std::string_view key) const;
  // Marks its filter as not packed yet.
  void Reset(std::byte* packed) const;
  // All the output channels of a block.
  void Run(RunArguments arguments, const StencilBlock& block) const;

 private:
  std::shared_ptr<const StencilOperator> direct_;
  int64_t offset_;
};

}  // namespace cuboid
