#include "client/cli/job.h"

#include <algorithm>
#include <utility>

#include "client/formats/npy.h"

namespace cuboid::client {
namespace {

constexpr AxisRoles kChannelsFirst = {0, {2, 3, 4}, 1};
constexpr AxisRoles kChannelsLast = {0, {1, 2, 3}, 4};
constexpr AxisRoles kBatchOfVolumes = {0, {1, 2, 3}};

// For a filter, `batch` is O and `channel` is I. A vector format's axes have no single roles.
std::optional<AxisRoles> RolesOf(Format format) {
  const Layout layout(format, 3);
  if (layout.DividedAxis()) return std::nullopt;
  const bool filter = IsFilterFormat(format);
  return AxisRoles{layout.Axis(filter ? 'O' : 'N'),
                   {layout.Axis('D'), layout.Axis('H'), layout.Axis('W')},
                   layout.Axis(filter ? 'I' : 'C')};
}

// For each wanted axis, the volume's axis that plays its role. Empty if the roles are unknown.
AxisOrder MatchAxes(const Volume& volume, const AxisRoles& wanted) {
  const int rank = volume.array.rank();
  if (rank < 3 || rank > wanted.rank()) return {};
  if (rank > 3 && !volume.geometry) {
    AxisOrder axes = IdentityOrder(rank);
    if (rank < wanted.rank()) axes.insert(axes.begin() + wanted.batch, kNewAxis);
    return axes;
  }
  // NIfTI keeps space first. A lone fourth axis holds channels, as in multi-modal scans.
  AxisOrder axes(wanted.rank(), kNewAxis);
  for (int axis = 0; axis < 3; ++axis) axes[wanted.spatial[axis]] = axis;
  if (rank > 3 && wanted.channel >= 0) axes[wanted.channel] = rank - 1;
  if (rank == wanted.rank()) axes[wanted.batch] = 3;
  return axes;
}

Placement Place(Volume volume, const std::optional<AxisRoles>& wanted) {
  const AxisOrder axes = wanted ? MatchAxes(volume, *wanted) : AxisOrder();
  if (axes.empty()) return {std::move(volume)};
  volume.array = volume.array.Rearranged(axes);
  Placement placement{std::move(volume), wanted};
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    if (axes[axis] == kNewAxis) placement.added_axes.push_back(axis);
  }
  return placement;
}

}  // namespace

bool IsNiftiName(const std::string& path) {
  const bool nifti = HasExtension(path, ".nii") || HasExtension(path, ".nii.gz");
  Require(nifti || HasExtension(path, ".npy"), "cannot tell the format of ", path,
          "; use a name that ends in .npy, .nii or .nii.gz");
  return nifti;
}

AxisOrder ReversedSpace(int rank) {
  AxisOrder axes = IdentityOrder(rank);
  std::reverse(axes.begin(), axes.begin() + std::min(rank, 3));
  return axes;
}

Volume ReadVolume(const std::string& path, bool reverse_axes) {
  if (!IsNiftiName(path)) return {ParseNpy(MapForReading(path), path)};
  Volume volume = ReadNifti(path);
  if (reverse_axes && volume.geometry) {
    volume.array = volume.array.Rearranged(ReversedSpace(volume.array.rank()));
    if (volume.array.rank() >= 3) volume.geometry = volume.geometry->Resampled(kReversedGrid);
  }
  return volume;
}

std::map<std::string, Volume> ReadNamedInputs(const JobOptions& options) {
  std::map<std::string, Volume> volumes;
  for (const std::string& assignment : options.inputs) {
    const auto [name, path] = SplitAssignment(assignment, "--input NAME=FILE");
    Require(volumes.emplace(name, ReadVolume(path, options.reverse_axes)).second, "the input ",
            name, " is given twice");
  }
  return volumes;
}

ModelInfo FindModel(const Client& client, const JobOptions& options, const CallOptions& call) {
  std::vector<ModelInfo> models = client.ListModels(call);
  std::erase_if(models, [&](const ModelInfo& model) {
    return model.name != options.model ||
           (!options.version.empty() && model.version != options.version);
  });
  if (models.empty()) {
    Fail(StatusCode::kNotFound, "the server has no operator or model '", options.model, "'",
         options.version.empty() ? "" : " of version ", options.version);
  }
  // Versions are numbers, so of two the longer is the newer.
  const auto preference = [](const ModelInfo& model) {
    return std::tuple(model.ready, model.version.size(), model.version);
  };
  const ModelInfo& best = *std::max_element(
      models.begin(), models.end(),
      [&](const ModelInfo& a, const ModelInfo& b) { return preference(a) < preference(b); });
  if (!best.ready) {
    Fail(StatusCode::kFailedPrecondition, "the model '", best.name,
         "' is not ready: ", best.reason);
  }
  return best;
}

Job::Job(const JobOptions& options, ModelInfo model, Volume main,
         const std::map<std::string, Volume>& others)
    : model_(std::move(model)),
      parameters_(options.parameters),
      request_{
          .model = model_.name, .parameters = parameters_.values(), .version = options.version} {
  const auto unnamed =
      std::find_if(model_.inputs.begin(), model_.inputs.end(),
                   [&](const TensorInfo& in) { return !others.contains(in.name); });
  Require(unnamed != model_.inputs.end() && (!is_operator() || unnamed == model_.inputs.begin()),
          "the main input of ", model_.name, " is given twice; leave it out of --input");

  DataType type = main.array.value_type();
  if (options.normalization) main.array = Normalized(main.array, *options.normalization);
  if (!is_operator()) {
    type = unnamed->spec.type;
  } else if (!IsFloat(type) && (is_convolution() || is_pooling() || options.normalization)) {
    type = DataType::kFp32;
  }
  main_ = Place(std::move(main), WantedRoles(unnamed->name));
  Add(unnamed->name, main_.volume.array, options.type.value_or(type));
  for (const auto& [name, volume] : others) AddInput(name, volume);
}

void Job::AddInput(const std::string& name, const Volume& volume) {
  if (!is_operator()) {
    Add(name, Place(volume, WantedRoles(name)).volume.array, Declared(name).spec.type);
    return;
  }
  const bool plain = is_convolution() && name == "filter" && volume.array.rank() == 3;
  Add(name, plain ? PlainFilter(volume.array) : volume.array, request_.inputs[0].tensor.spec.type);
}

const TensorSpec* Job::InputSpec(const std::string& name) const {
  for (const Input& input : request_.inputs) {
    if (input.name == name) return &input.tensor.spec;
  }
  return nullptr;
}

const TensorInfo& Job::Declared(const std::string& name) const {
  std::vector<std::string> names;
  for (const TensorInfo& input : model_.inputs) {
    if (input.name == name) return input;
    names.push_back(input.name);
  }
  Fail(StatusCode::kInvalidArgument, model_.name, " has no input '", name, "', only ", names);
}

std::optional<AxisRoles> Job::WantedRoles(const std::string& name) const {
  if (is_convolution() || is_pooling()) return RolesOf(parameters_.data_format());
  if (is_operator()) {
    // Three block sizes leave a plain volume no axis to serve as the batch.
    if (parameters_.Integers("block_shape").size() == 3) return kBatchOfVolumes;
    return std::nullopt;
  }
  const Shape& declared = Declared(name).spec.shape;
  if (declared.size() != 5) return std::nullopt;
  // ONNX does not record a layout, and only networks from Keras tend to keep channels last.
  const auto few = [](int64_t size) { return size >= 1 && size <= 4; };
  return few(declared[4]) && !few(declared[1]) ? kChannelsLast : kChannelsFirst;
}

// The same taps filter each channel on its own.
Array Job::PlainFilter(const Array& taps) {
  const std::optional<AxisRoles> roles = RolesOf(parameters_.filter_format());
  Array filter = Place({taps}, roles).volume.array;
  if (!roles || !main_.roles) return filter;
  const int64_t channels = main_.volume.array.shape[main_.roles->channel];
  if (channels > 1) {
    request_.parameters.emplace("groups", StrCat(channels));
    filter.shape[Is("conv3d") ? roles->batch : roles->channel] = channels;  // Its stride is 0.
  }
  return filter;
}

void Job::Add(const std::string& name, const Array& array, DataType type) {
  const auto read = [array, type, name](const Box& box, std::byte* out) {
    try {
      array.Read(box, type, out);
    } catch (const Error& error) {
      Fail(error.code(), "cannot convert the input '", name, "': ", error.what());
    }
  };
  request_.inputs.push_back({name, {{type, array.shape}}, read});
}

}  // namespace cuboid::client
