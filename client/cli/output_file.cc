#include "client/cli/output_file.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "client/formats/npy.h"

namespace cuboid::client {

OutputFile::OutputFile(std::string name, const std::string& path)
    : name_(std::move(name)), nifti_(IsNiftiName(path)), file_(path) {}

void OutputFile::Create(const TensorSpec& spec, ResultLayout layout, bool reverse_axes) {
  layout_ = std::move(layout);
  type_ = spec.type;
  AxisOrder axes = nifti_ ? layout_.nifti_axes : layout_.npy_axes;
  std::optional<Geometry> geometry = layout_.geometry;
  if (nifti_ && reverse_axes) {
    std::reverse(axes.begin(), axes.begin() + std::min<int64_t>(std::ssize(axes), 3));
    if (geometry) geometry = geometry->Resampled(kReversedGrid);
  }
  const TensorSpec stored{spec.type, Permute(spec.shape, axes)};
  stored_ =
      nifti_ ? CreateNifti(file_, stored, geometry.value_or(Geometry())) : CreateNpy(file_, stored);
  AxisOrder inverse(spec.rank(), kNewAxis);
  for (int axis = 0; axis < std::ssize(axes); ++axis) inverse[axes[axis]] = axis;
  result_ = stored_.Rearranged(inverse);
}

void OutputFile::Finish() {
  if (nifti_) FinishNifti(file_, stored_);
}

std::string OutputFile::Description() const {
  return StrCat(file_.path(), ": ", stored_.type, " ", stored_.shape);
}

std::vector<std::string> Names(const std::vector<TensorInfo>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) names.push_back(tensor.name);
  return names;
}

std::list<OutputFile> OpenOutputs(const std::vector<std::string>& arguments,
                                  const ModelInfo& model) {
  const std::vector<std::string> names = Names(model.outputs);
  std::list<OutputFile> files;
  std::set<std::string> taken_names;
  std::set<std::filesystem::path> taken_paths;
  for (std::string path : arguments) {
    Require(files.size() < names.size(), "-o is given ", arguments.size(), " times, but ",
            model.name, " has only the outputs ", names);
    std::string name = names[files.size()];
    const size_t equals = path.find('=');
    const bool named = equals != std::string::npos &&
                       std::count(names.begin(), names.end(), path.substr(0, equals)) > 0;
    if (named) {
      name = path.substr(0, equals);
      path.erase(0, equals + 1);
    } else if (names.size() > 1 && equals < path.find('/')) {
      Fail(StatusCode::kInvalidArgument, model.name, " has no output '", path.substr(0, equals),
           "', only ", names, "; write ./", path, " if that is a file's name");
    }
    files.emplace_back(name, path);
    Require(taken_names.insert(name).second, "-o gives the output ", name, " twice");
    Require(taken_paths.insert(std::filesystem::weakly_canonical(std::filesystem::absolute(path)))
                .second,
            "-o gives the file ", path, " twice");
  }
  return files;
}

}  // namespace cuboid::client
