// Weights that a model keeps in another file.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "kernels/base/tensor.h"

namespace cuboid::importer {

// Reads the tensor that ONNX's entries `location`, `offset` and `length` point to. Throws
// INVALID_ARGUMENT unless the file lies, once all links are followed, within `folder` or within the
// folder that an .onnx link in `folder` leads to.
Tensor ReadSideFile(const std::filesystem::path& folder,
                    const std::map<std::string, std::string>& entries, const TensorSpec& spec);

}  // namespace cuboid::importer
