#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <list>
#include <mutex>
#include <set>

#include "client/cli/commands.h"
#include "client/cli/result_layout.h"
#include "client/cli/terminal.h"
#include "client/formats/npy.h"
#include "client/formats/preview.h"

namespace cuboid::client {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class ProgressBar {
 public:
  void Update(const Progress& progress) {
    const std::scoped_lock lock(mutex_);
    if (progress_.received_bytes == 0 || progress.received_bytes < progress_.received_bytes) {
      first_result_ = Clock::now();
      first_result_bytes_ = progress.received_bytes;
    }
    progress_ = progress;
  }

  std::string Text() const {
    constexpr int kWidth = 24;
    const std::scoped_lock lock(mutex_);
    const std::string elapsed = FormatSeconds(SecondsSince(start_));
    if (progress_.output_bytes == 0) return "waiting for the server  " + elapsed;
    // Results measure the work best. Until some arrive there is only the upload to go by.
    const bool results = progress_.received_bytes > 0;
    if (!results && progress_.sent_bytes == progress_.input_bytes) return "computing  " + elapsed;
    const auto done =
        static_cast<double>(results ? progress_.received_bytes : progress_.sent_bytes);
    const auto total =
        static_cast<double>(results ? progress_.output_bytes : progress_.input_bytes);
    const double rate =
        results ? (done - static_cast<double>(first_result_bytes_)) / SecondsSince(first_result_)
                : done / SecondsSince(start_);
    const auto filled = static_cast<size_t>(kWidth * std::min(done / total, 1.0));
    return fmt::format("[{:<{}}] {:3.0f}%  {} {}  {}{}", std::string(filled, '#'), kWidth,
                       100 * done / total, FormatBytes(done), results ? "received" : "sent",
                       elapsed,
                       rate > 0 ? ", " + FormatSeconds((total - done) / rate) + " left" : "");
  }

 private:
  mutable std::mutex mutex_;
  Progress progress_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point first_result_;
  int64_t first_result_bytes_ = 0;
};

class OutputFile {
 public:
  OutputFile(std::string name, const std::string& path)
      : name_(std::move(name)), nifti_(IsNiftiName(path)), file_(path) {}

  const std::string& name() const { return name_; }
  const ResultLayout& layout() const { return layout_; }
  // The file's elements under the result's own axes.
  const Array& result() const { return result_; }

  void Create(const Job& job, const TensorSpec& spec, bool reverse_axes) {
    layout_ = LayOutResult(job, spec.shape);
    type_ = spec.type;
    AxisOrder axes = nifti_ ? layout_.nifti_axes : layout_.npy_axes;
    Geometry geometry = layout_.geometry;
    if (nifti_ && reverse_axes) {
      std::reverse(axes.begin(), axes.begin() + std::min<int64_t>(std::ssize(axes), 3));
      if (job.main().volume.geometry) geometry = geometry.Resampled(kReversedGrid);
    }
    const TensorSpec stored{spec.type, Permute(spec.shape, axes)};
    stored_ = nifti_ ? CreateNifti(file_, stored, geometry) : CreateNpy(file_, stored);
    AxisOrder inverse(spec.rank(), kNewAxis);
    for (int axis = 0; axis < std::ssize(axes); ++axis) inverse[axes[axis]] = axis;
    result_ = stored_.Rearranged(inverse);
  }

  void Write(const Box& box, const std::byte* data) const { result_.Write(box, type_, data); }

  void Finish() {
    if (nifti_) FinishNifti(file_, stored_);
  }

  void Commit() { file_.Commit(); }

  std::string Description() const {
    return StrCat(file_.path(), ": ", stored_.type, " ", stored_.shape);
  }

 private:
  std::string name_;
  bool nifti_;
  PendingFile file_;
  ResultLayout layout_;
  DataType type_ = DataType::kFp32;
  Array stored_;
  Array result_;
};

std::vector<std::string> Names(const std::vector<TensorInfo>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) names.push_back(tensor.name);
  return names;
}

// A plain FILE takes the next output in the model's order.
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

// The spatial axes, or else the three longest.
AxisOrder ShownAxes(const ResultLayout& layout, const Shape& shape) {
  AxisOrder axes = layout.is_volume ? layout.nifti_axes : IdentityOrder(shape.size());
  if (!layout.is_volume && axes.size() > 3) {
    std::stable_sort(axes.begin(), axes.end(), [&](int a, int b) { return shape[a] > shape[b]; });
    std::sort(axes.begin(), axes.begin() + 3);
  }
  axes.resize(3, kNewAxis);
  return axes;
}

std::string Preview(const Job& job, const OutputFile& output) {
  const Array& whole = output.result();
  Require(whole.bytes() > 0, "the result is empty, so there is nothing to preview");
  const Array result = whole.Rearranged(ShownAxes(output.layout(), whole.shape));
  const Geometry& geometry = output.layout().geometry;
  if (job.is_operator() || IsFloat(result.type)) return DrawPreview(result, std::nullopt, geometry);
  std::optional<Array> image;
  if (const Placement& main = job.main(); main.roles && output.layout().is_volume) {
    image = main.volume.array.Rearranged({main.roles->spatial.begin(), main.roles->spatial.end()});
  }
  return DrawPreview(image, result, geometry);
}

}  // namespace

void Run(const ServerOptions& server, const RunCommand& command) {
  const Clock::time_point start = Clock::now();
  std::optional<PendingFile> preview;
  if (!command.preview.empty()) preview.emplace(command.preview);
  Volume input = ReadVolume(command.input, command.job.reverse_axes);
  const std::map<std::string, Volume> others = ReadNamedInputs(command.job);
  const Client client(server.client);
  const ModelInfo model = FindModel(client, command.job, server.call);
  std::list<OutputFile> files = OpenOutputs(command.outputs, model);
  const Job job(command.job, model, std::move(input), others);
  Request request = job.request();
  for (const OutputFile& file : files) request.outputs.push_back(file.name());

  ProgressBar bar;
  std::map<size_t, const OutputFile*> file_of_output;
  RunOptions options{.call = server.call};
  options.on_progress = [&](const Progress& progress) { bar.Update(progress); };
  options.on_accept = [&](const std::vector<TensorInfo>& outputs) {
    file_of_output.clear();
    const std::vector<std::string> names = Names(outputs);
    for (OutputFile& file : files) {
      const size_t index = std::find(names.begin(), names.end(), file.name()) - names.begin();
      Require(index < names.size(), "the server's reply lacks the output ", file.name());
      file.Create(job, outputs[index].spec, command.job.reverse_axes);
      file_of_output.emplace(index, &file);
    }
  };
  options.on_chunk = [&](size_t output, const Box& box, const std::byte* data) {
    const auto file = file_of_output.find(output);
    if (file != file_of_output.end()) file->second->Write(box, data);
  };

  std::optional<StatusLine> line;
  if (!command.quiet) line.emplace([&] { return bar.Text(); });
  const Result result = client.Run(request, options);
  if (!command.quiet) line.emplace([&] { return "saving  " + FormatSeconds(SecondsSince(start)); });
  for (OutputFile& file : files) file.Finish();
  if (preview) preview->Append(Preview(job, files.front()));
  line.reset();

  ExitIfInterrupted();
  for (OutputFile& file : files) file.Commit();
  if (preview) preview->Commit();
  if (command.quiet) return;
  for (const OutputFile& file : files) fmt::print("{}\n", Printable(file.Description()));
  for (const std::string& name : Names(model.outputs)) {
    if (std::count(request.outputs.begin(), request.outputs.end(), name) > 0) continue;
    fmt::print("the output {0} was left out; add -o {0}=FILE to save it\n", Printable(name));
  }
  fmt::print("done in {:.2f} s, of which the server computed for {:.2f} s\n", SecondsSince(start),
             std::chrono::duration<double>(result.compute_time).count());
}

}  // namespace cuboid::client
