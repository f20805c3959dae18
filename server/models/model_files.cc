#include "server/models/model_files.h"

#include <strings.h>

#include <algorithm>
#include <charconv>

#include "kernels/base/status.h"
#include "server/models/onnx/network.h"
#include "server/models/triton_config.h"

namespace cuboid {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPipelineFile = "pipeline.json";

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

bool HoldsPipeline(const fs::path& folder) {
  std::error_code error;
  return fs::exists(fs::symlink_status(folder / kPipelineFile, error));
}

// The file that makes a folder a version of its model.
fs::path FileIn(const fs::path& folder, const TritonConfig& config) {
  if (HoldsPipeline(folder)) return folder / kPipelineFile;
  // Triton keeps a model that has side files in a folder with the file's name.
  std::error_code error;
  const fs::path file = folder / config.file_name;
  return fs::is_directory(file, error) ? file / "model.onnx" : file;
}

bool HasLeadingZero(const std::string& version) { return version.size() > 1 && version[0] == '0'; }

void AddVersions(const fs::path& folder, const TritonConfig& config, ModelFiles& files) {
  const std::string name = folder.filename();
  const auto note_if_model = [&](const fs::path& file) {
    if (!IsOnnx(file) && !IsPipeline(file)) return;
    files.misplaced =
        StrCat("'", name, "/", file.lexically_relative(folder).string(), "' is not served; move ",
               "it to '", name, "/VERSION/", IsPipeline(file) ? kPipelineFile : config.file_name,
               "', where VERSION is a number without leading zeros");
  };
  std::error_code error;
  const std::vector<fs::path> entries = Entries(folder, error);
  const bool is_pipeline = HoldsPipeline(folder);
  if (is_pipeline) files.versions[1].push_back(folder / kPipelineFile);
  // Triton skips 02/, so it must not outrank the version that Triton would serve.
  const bool skips_padded = std::any_of(entries.begin(), entries.end(), [](const fs::path& entry) {
    return ParseVersion(entry.filename()) && !HasLeadingZero(entry.filename());
  });
  for (const fs::path& entry : entries) {
    // The ONNX files in and below a pipeline's folder are its networks.
    if (is_pipeline && !HoldsPipeline(entry)) continue;
    const std::optional<int64_t> version = ParseVersion(entry.filename());
    if (entry.filename() == config.file_name) {
      files.versions[1].push_back(FileIn(folder, config));
    } else if (!fs::is_directory(entry, error)) {
      note_if_model(entry);
    } else if (version && !(skips_padded && HasLeadingZero(entry.filename()))) {
      files.versions[*version].push_back(FileIn(entry, config));
    } else {
      for (const fs::path& file : Entries(entry, error)) note_if_model(file);
    }
  }
}

void ApplyVersionPolicy(const fs::path& folder, const TritonConfig& config, ModelFiles& files) {
  int64_t from_the_top = std::ssize(files.versions);
  for (const auto& [version, paths] : files.versions) {
    const bool served = config.specific_versions.empty()
                            ? from_the_top <= config.latest_versions.value_or(from_the_top)
                            : config.specific_versions.contains(version);
    if (!served) files.withheld.insert(version);
    --from_the_top;
  }
  for (const int64_t version : files.withheld) files.versions.erase(version);
  for (const int64_t version : config.specific_versions) {
    if (files.versions.contains(version)) continue;
    files.versions[version] = {folder / StrCat(version) / config.file_name};
  }
}

void AddFolder(const fs::path& folder, ModelFiles& files) {
  TritonConfig config;
  try {
    config = ReadTritonConfig(folder / "config.pbtxt");
  } catch (const Error& error) {
    files.config_error = StrCat("'", folder.filename().string(), "/config.pbtxt': ", error.what());
  }
  AddVersions(folder, config, files);
  ApplyVersionPolicy(folder, config, files);
}

}  // namespace

std::map<std::string, ModelFiles> ListModelFiles(const fs::path& directory) {
  std::map<std::string, ModelFiles> models;
  if (directory.empty()) return models;
  std::error_code error;
  std::vector<fs::path> entries = Entries(directory, error);
  Require(!error, "cannot read the model directory '", directory.string(), "': ", error.message());
  // Files come first, so that a folder's version_policy sees DIR/NAME.onnx too.
  const auto folders = std::partition(entries.begin(), entries.end(), [&](const fs::path& entry) {
    return !fs::is_directory(entry, error);
  });
  for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
    if (entry >= folders) {
      AddFolder(*entry, models[entry->filename()]);
    } else if (IsOnnx(*entry)) {
      models[entry->stem()].versions[1].push_back(*entry);
    }
  }
  std::erase_if(models, [](const auto& model) {
    return model.second.versions.empty() && model.second.misplaced.empty();
  });
  return models;
}

bool IsPipeline(const fs::path& file) { return file.filename() == kPipelineFile; }

std::optional<int64_t> ParseVersion(const std::string& text) {
  int64_t version = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), version).ptr;
  return end == text.data() + text.size() && version >= 0 ? std::optional(version) : std::nullopt;
}

}  // namespace cuboid
