#include "kernels/ops/loops/output_plane.h"

namespace cuboid {

OutputPlane OutputPlaneOf(const RunArguments& arguments, const Shape& output, int64_t plane) {
  const EpiloguePlanes& epilogue = arguments.epilogue;
  const int64_t batch_entry = output.size() == 5 ? plane / output[1] : 0;
  const auto voxels = [&](const std::optional<Planes>& operand) {
    return operand ? VoxelsOf(*operand, plane) : Voxels<const float>{};
  };
  const auto row = [&](const std::optional<Planes>& operand) {
    return operand ? operand->at<const float>(batch_entry) : nullptr;
  };
  auto* data = arguments.output.at<float>(plane);
  constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
  const bool whole_lines = reinterpret_cast<uintptr_t>(data) % kCacheLine == 0 &&
                           arguments.output.voxel_stride % kLineFloats == 0 &&
                           ChannelCount(output) % kLineFloats == 0;
  return {.output = {data, arguments.output.voxel_stride},
          .residual = voxels(epilogue.residual),
          .late_residual = voxels(epilogue.late_residual),
          .scale = row(epilogue.scale),
          .shift = row(epilogue.shift),
          .slope = row(epilogue.slope),
          .activation = epilogue.activation,
          .streaming = arguments.output_is_cold && whole_lines};
}

}  // namespace cuboid
