// Finds the models in a directory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace cuboid {

struct ModelFiles {
  // Two files that claim one version are both listed.
  std::map<int64_t, std::vector<std::filesystem::path>> versions;
  // Why an ONNX file in the model's folder is no version of it. Empty if there is no such file.
  std::string misplaced;
};

// Lists DIR/NAME.onnx, DIR/NAME/model.onnx and DIR/NAME/VERSION/model.onnx by name, leaving out
// names that start with a dot. A request's text is only ever looked up in this listing, and never
// made into a path. Throws INVALID_ARGUMENT if the directory cannot be read.
std::map<std::string, ModelFiles> ListModelFiles(const std::filesystem::path& directory);

// Nothing unless the text is a whole number that is not negative.
std::optional<int64_t> ParseVersion(const std::string& text);

}  // namespace cuboid
