#include "server/models/model_files.h"

#include <strings.h>

#include <charconv>

#include "kernels/base/status.h"
#include "server/models/onnx/network.h"

namespace cuboid {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> Entries(const fs::path& directory, std::error_code& error) {
  std::vector<fs::path> entries;
  for (fs::directory_iterator entry(directory, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.') && importer::IsUtf8(name)) entries.push_back(entry->path());
  }
  return entries;
}

}  // namespace

std::map<std::string, ModelFiles> ListModelFiles(const fs::path& directory) {
  std::map<std::string, ModelFiles> models;
  if (directory.empty()) return models;
  std::error_code error;
  const std::vector<fs::path> entries = Entries(directory, error);
  Require(!error, "cannot read the model directory '", directory.string(), "': ", error.message());
  for (const fs::path& entry : entries) {
    if (fs::is_directory(entry, error)) {
      for (const fs::path& folder : Entries(entry, error)) {
        const std::optional<int64_t> version = ParseVersion(folder.filename());
        if (version && fs::is_directory(folder, error)) {
          models[entry.filename()][*version].push_back(folder / "model.onnx");
        }
      }
    } else if (strcasecmp(entry.extension().c_str(), ".onnx") == 0) {
      models[entry.stem()][1].push_back(entry);
    }
  }
  return models;
}

std::optional<int64_t> ParseVersion(const std::string& text) {
  int64_t version = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), version).ptr;
  return end == text.data() + text.size() && version >= 0 ? std::optional(version) : std::nullopt;
}

}  // namespace cuboid
