// Turns class scores into labels.
#pragma once

#include "kernels/ops/description.h"

namespace cuboid {

namespace op {

// The index of the first largest of an FP32 tensor's channels (the first NaN, if there is one), as
// a single channel of UINT8, or of UINT16 above 256 channels.
struct ChannelArgMax {
  static constexpr std::string_view kKind = "ChannelArgMax";

  TensorSpec Output(Specs inputs) const;
  OperatorPtr Choose(const Target& target, Specs inputs) const;
};

}  // namespace op
}  // namespace cuboid
