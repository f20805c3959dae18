// A network from an ONNX file, as a model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <limits>
#include <string>

#include "kernels/ops/stencil/geometry.h"
#include "kernels/simd/isa.h"
#include "server/models/model.h"

namespace cuboid {

struct OnnxModelOptions {
  std::string name;
  std::string version = "1";
  // Side files are read only from within it.
  std::filesystem::path folder;
  Machine machine;
  int64_t weight_bytes = std::numeric_limits<int64_t>::max();
  // For the constant nodes of one plan.
  int64_t folding_bytes = std::numeric_limits<int64_t>::max();
};

// Throws INVALID_ARGUMENT for a file that is damaged or not supported, and RESOURCE_EXHAUSTED for
// one that is too large.
ModelPtr LoadOnnxModel(std::istream& file, const OnnxModelOptions& options);

// The graph of a model from LoadOnnxModel for one window, as AddSlidingWindows takes it. A 2-D
// network sees the slice across the first axis whose window is 1.
Graph OnnxWindowGraph(const Model& model, int64_t channels, const Axes3& window, const Team& team);

}  // namespace cuboid
