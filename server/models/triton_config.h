// Reads the config.pbtxt that Triton keeps in a model's folder. Whatever in it would change an
// answer is either honoured or refused by name; what only tunes Triton is skipped.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>

namespace cuboid {

struct TritonConfig {
  // The name of the ONNX file in each version's folder.
  std::string file_name = "model.onnx";
  // From version_policy, which sets at most one of them: serve only so many of the highest
  // versions, or only these.
  std::optional<int64_t> latest_versions;
  std::set<int64_t> specific_versions;
};

// Gives the defaults if there is no such file. Throws INVALID_ARGUMENT, naming the line or the
// field, for one that cannot be read or honoured.
TritonConfig ReadTritonConfig(const std::filesystem::path& file);

}  // namespace cuboid
