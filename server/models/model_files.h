// Finds the models in a directory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace cuboid {

// By version. Two files that claim one version are both listed.
using ModelFiles = std::map<int64_t, std::vector<std::filesystem::path>>;

// Lists DIR/NAME.onnx and DIR/NAME/VERSION/model.onnx by name, leaving out names that start with a
// dot. A request's text is only ever looked up in this listing, and never made into a path. Throws
// INVALID_ARGUMENT if the directory cannot be read.
std::map<std::string, ModelFiles> ListModelFiles(const std::filesystem::path& directory);

// Nothing unless the text is a whole number that is not negative.
std::optional<int64_t> ParseVersion(const std::string& text);

}  // namespace cuboid
