#include "kernels/ops/conv/spare_direct.h"

#include <mutex>

#include "kernels/base/memory.h"
#include "kernels/base/text.h"

namespace cuboid {

// A cache line before the filter holds a flag that says whether it is there.
Packing SpareDirect::PackingAfter(std::string_view key) const {
  const Packing direct = direct_->packing().value_or(Packing{});
  return {1, offset_ + kCacheLine + direct.bytes, StrCat(key, " ", direct.key)};
}

void SpareDirect::Reset(std::byte* packed) const { new (packed + offset_) std::once_flag; }

void SpareDirect::Run(RunArguments arguments, const StencilBlock& block) const {
  auto* flag = const_cast<std::byte*>(arguments.packed_weights) + offset_;
  std::call_once(*reinterpret_cast<std::once_flag*>(flag),
                 [&] { direct_->Pack({}, arguments.inputs[1].data, flag + kCacheLine); });
  arguments.packed_weights = flag + kCacheLine;
  arguments.output_is_cold = false;
  direct_->RunAllParts(arguments, block);
}

}  // namespace cuboid
