#include "server/models/onnx/side_file.h"

#include <strings.h>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "kernels/base/status.h"

namespace cuboid::importer {
namespace {

namespace fs = std::filesystem;

int64_t ByteCount(const std::map<std::string, std::string>& entries, const std::string& key,
                  int64_t otherwise) {
  const auto found = entries.find(key);
  if (found == entries.end()) return otherwise;
  const std::string& text = found->second;
  int64_t count = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  Require(end == text.data() + text.size() && count >= 0, "the side file's ", key, " is '", text,
          "', which is no number of bytes");
  return count;
}

bool IsWithin(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

// KServe and model caches fill a folder with one link for each file. A side file may then lie where
// the link to the ONNX file leads.
bool IsBesideLinkedModel(const fs::path& path, const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (strcasecmp(entry->path().extension().c_str(), ".onnx") != 0) continue;
    std::error_code dangling;
    const fs::path model = fs::canonical(entry->path(), dangling);
    if (!dangling && model != path && IsWithin(path, model.parent_path())) return true;
  }
  return false;
}

fs::path Resolve(const fs::path& folder, const std::string& location) {
  std::error_code error;
  const fs::path root = fs::canonical(folder, error);
  // The spelling is checked first, so that a message tells nothing about files elsewhere.
  const bool spelled_within = !error && fs::path(location).is_relative() &&
                              location.find('\0') == std::string::npos &&
                              IsWithin((root / location).lexically_normal(), root);
  fs::path path = spelled_within ? fs::weakly_canonical(root / location, error) : fs::path();
  Require(spelled_within && !error && (IsWithin(path, root) || IsBesideLinkedModel(path, root)),
          "the side file '", location, "' lies outside the model's folder");
  Require(fs::is_regular_file(path, error), "the side file '", location,
          "' is missing; copy it next to the model");
  return path;
}

}  // namespace

Tensor ReadSideFile(const fs::path& folder, const std::map<std::string, std::string>& entries,
                    const TensorSpec& spec) {
  const auto location = entries.find("location");
  Require(location != entries.end(), "its side file has no location");
  const int64_t offset = ByteCount(entries, "offset", 0);
  const int64_t length = ByteCount(entries, "length", spec.bytes());
  Require(length == spec.bytes(), "it has ", length, " bytes in its side file, but needs ",
          spec.bytes());

  std::ifstream file(Resolve(folder, location->second), std::ios::binary | std::ios::ate);
  Require(file.good(), "the side file '", location->second, "' cannot be opened");
  const int64_t size = file.tellg();
  Require(length <= size && offset <= size - length, "the side file '", location->second,
          "' is cut short: it has ", size, " bytes, and the tensor takes ", length, " from ",
          offset);
  Tensor tensor(spec);
  file.seekg(offset).read(reinterpret_cast<char*>(tensor.data()), length);
  Require(file.good(), "the side file '", location->second, "' cannot be read");
  return tensor;
}

}  // namespace cuboid::importer
