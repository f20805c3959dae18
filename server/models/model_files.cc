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

bool IsOnnx(const fs::path& file) { return strcasecmp(file.extension().c_str(), ".onnx") == 0; }

void AddFolder(const fs::path& folder, std::map<std::string, ModelFiles>& models) {
  const std::string name = folder.filename();
  const auto note_if_onnx = [&](const fs::path& file) {
    if (!IsOnnx(file)) return;
    models[name].misplaced =
        StrCat("'", name, "/", file.lexically_relative(folder).string(), "' is not served; move ",
               "it to '", name, "/VERSION/model.onnx', where VERSION is a number");
  };
  std::error_code error;
  for (const fs::path& entry : Entries(folder, error)) {
    if (entry.filename() == "model.onnx") {
      models[name].versions[1].push_back(entry);
    } else if (!fs::is_directory(entry, error)) {
      note_if_onnx(entry);
    } else if (const std::optional<int64_t> version = ParseVersion(entry.filename())) {
      models[name].versions[*version].push_back(entry / "model.onnx");
    } else {
      for (const fs::path& file : Entries(entry, error)) note_if_onnx(file);
    }
  }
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
      AddFolder(entry, models);
    } else if (IsOnnx(entry)) {
      models[entry.stem()].versions[1].push_back(entry);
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
