// Finds the models in a directory, and which of their versions are to be served.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace cuboid {

struct ModelFiles {
  // For each version its ONNX file or its pipeline.json. Two that claim one version are both
  // listed, and one that should be there is listed even if it is not.
  std::map<int64_t, std::vector<std::filesystem::path>> versions;
  // The versions that are in the directory, but that config.pbtxt's version_policy leaves out.
  std::set<int64_t> withheld;
  // Why config.pbtxt keeps every version from loading. Empty if it does not.
  std::string config_error;
  // Why a file in the model's folder is no version of it. Empty if there is no such file.
  std::string misplaced;
};

// Lists DIR/NAME.onnx, and the folders DIR/NAME and DIR/NAME/VERSION that hold model.onnx or
// pipeline.json, leaving out names that start with a dot. A request's text is only ever looked up
// in this listing, and never made into a path. Throws INVALID_ARGUMENT if the directory cannot be
// read.
std::map<std::string, ModelFiles> ListModelFiles(const std::filesystem::path& directory);

// Whether a listed file is a pipeline.json.
bool IsPipeline(const std::filesystem::path& file);

// Nothing unless the text is a whole number that is not negative.
std::optional<int64_t> ParseVersion(const std::string& text);

}  // namespace cuboid
