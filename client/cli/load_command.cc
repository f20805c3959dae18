#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "client/cli/commands.h"
#include "client/cli/terminal.h"
#include "client/load/workload.h"

namespace cuboid::client {
namespace {

// With different inputs in flight, a reply that reaches the wrong caller fails the check.
constexpr int kCheckedVariants = 4;

// Floats lie in [0, 1), and integers in 0 to 99.
Volume RandomVolume(const TensorSpec& spec, std::mt19937& random) {
  Array array = Array::Dense(spec, false);
  array.storage = std::make_shared<Storage>(array.bytes());
  std::vector<float> block;
  for (int64_t done = 0; done < spec.elements(); done += std::ssize(block)) {
    block.resize(std::min<int64_t>(spec.elements() - done, 1 << 16));
    for (float& value : block) {
      value = IsFloat(spec.type)
                  ? static_cast<float>(random() >> 8) / (1 << 24)
                  : static_cast<float>(random() % (spec.type == DataType::kBool ? 2 : 100));
    }
    Convert(reinterpret_cast<const std::byte*>(block.data()), DataType::kFp32,
            array.storage->bytes().data() + done * SizeOf(spec.type), spec.type, std::ssize(block));
  }
  return {array};
}

// Free sizes become 1 for the batch and the channels, and 64 in space.
Shape DefaultShape(const TensorInfo& declared) {
  Shape shape = declared.spec.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0) shape[axis] = axis < 2 ? 1 : 64;
  }
  return shape;
}

// 3x3x3, with as many channels out as in.
Shape FittingFilter(const PreparedRequest& prepared) {
  const Parameters& parameters = prepared.parameters();
  const Shape& input = prepared.main().volume.array.shape;
  const Layout layout(parameters.data_format(), 3);
  if (input.empty()) return {};
  const int64_t channels =
      std::ssize(input) == layout.rank() ? layout.SizesOf(input).channels : input.back();
  const Shape groups = parameters.Integers("groups");
  const int64_t share =
      groups.size() == 1 && groups[0] > 0 ? CeilDiv(channels, groups[0]) : channels;
  const bool forward = prepared.Is("conv3d");
  return Layout(parameters.filter_format(), 3)
      .ShapeOf({forward ? channels : share, {3, 3, 3}, forward ? share : channels}, 4);
}

Request MakeRequest(const LoadCommand& command, const ModelInfo& model, std::mt19937& random) {
  const bool builtin = model.platform == "builtin";
  std::map<std::string, Volume> volumes = ReadNamedInputs(command.request);
  Require(!model.inputs.empty(), model.name, " has no inputs");
  const std::string& main_name = model.inputs[0].name;
  if (!command.input.empty()) {
    Require(
        volumes.emplace(main_name, ReadVolume(command.input, command.request.reverse_axes)).second,
        "the input ", main_name, " is given twice");
  }
  const auto generate = [&](const std::string& name, const Shape& shape) {
    DataType type = command.request.type.value_or(DataType::kFp32);
    for (const TensorInfo& input : model.inputs) {
      if (!builtin && input.name == name) type = input.spec.type;
    }
    Require(volumes.emplace(name, RandomVolume({type, shape}, random)).second, "the input ", name,
            " is given twice");
  };
  for (const auto& [name, shape] : ParseShapes(command.shapes)) {
    generate(name.empty() ? main_name : name, shape);
  }
  if (builtin && !volumes.contains(main_name)) {
    const Layout layout(Parameters(command.request.parameters).data_format(), 3);
    const int64_t batch = model.name == "batch_to_space" ? 8 : 1;
    generate(main_name, layout.ShapeOf({batch, {32, 32, 32}, 16}, 4));
  }
  for (const TensorInfo& input : model.inputs) {
    if (!builtin && !volumes.contains(input.name)) generate(input.name, DefaultShape(input));
  }

  Volume main = std::move(volumes.extract(main_name).mapped());
  PreparedRequest prepared(command.request, model, std::move(main), volumes);
  if (prepared.is_convolution() && !volumes.contains("filter")) {
    prepared.AddInput("filter", RandomVolume({DataType::kFp32, FittingFilter(prepared)}, random));
  }
  return prepared.request();
}

Stage RunWithProgress(const Workload& workload, const Schedule& schedule) {
  Tally tally;
  const auto start = std::chrono::steady_clock::now();
  const StatusLine line([&] {
    const double measured = SecondsSince(start) - schedule.warmup_seconds;
    if (measured <= 0) return Label(schedule) + ": warming up";
    return fmt::format("{}: {} of {}  {} ok, {} failed  {:.1f} per second", Label(schedule),
                       FormatSeconds(measured), FormatSeconds(schedule.seconds), tally.ok.load(),
                       tally.failed.load(), static_cast<double>(tally.ok) / measured);
  });
  return RunStage(
      schedule, [&](int64_t number) { return workload.TimeOneCall(number); }, Interruption(),
      tally);
}

}  // namespace

bool Load(const ServerOptions& server, const LoadCommand& command) {
  std::optional<PendingFile> json;
  std::optional<PendingFile> html;
  if (!command.json.empty()) json.emplace(command.json);
  if (!command.report.empty()) html.emplace(command.report);

  const ModelInfo model = FindModel(Client(server.client), command.request, server.call);
  Workload workload(server.client, server.call, command.api == "oip" ? Api::kOip : Api::kStream,
                    command.connections, command.check);
  std::mt19937 random;  // Unseeded, so that every run sends the same inputs.
  Report report{.model = model.name,
                .server = server.client.server,
                .server_facts = AskServerFacts(server),
                .api = command.api,
                .connections = command.connections,
                .checked = command.check};
  for (int variant = 0; variant < (command.check ? kCheckedVariants : 1); ++variant) {
    const Request request = MakeRequest(command, model, random);
    workload.Add(request);
    if (variant > 0) continue;
    report.parameters = request.parameters;
    for (const Input& input : request.inputs)
      report.inputs.push_back({input.name, input.tensor.spec});
  }
  report.request_bytes = workload.request_bytes();
  report.reply_bytes = workload.reply_bytes();

  Schedule schedule = command.schedule;
  const bool open = !command.rates.empty();
  const size_t stages = open ? command.rates.size() : command.concurrencies.size();
  for (size_t i = 0; i < stages && !Interruption().stop_requested(); ++i) {
    if (open) schedule.rate = command.rates[i];
    if (!open) schedule.concurrency = command.concurrencies[i];
    report.stages.push_back(Summarize(RunWithProgress(workload, schedule)));
  }
  report.has_thresholds = command.thresholds.any();
  report.failures = Judge(report.stages, command.thresholds);

  if (json) json->Append(ToJson(report));
  if (html) html->Append(ToHtml(report));
  if (json) json->Commit();
  if (html) html->Commit();
  fmt::print("{}\n{}\n\n{}", Printable(Headline(report)), Printable(DescribeServer(report)),
             FormatTable(ToTable(report), 1));
  for (const Summary& stage : report.stages) {
    for (const auto& [status, message] : stage.first_messages) {
      fmt::print("{}: {} x {}: {}\n", Label(stage.schedule), stage.counts.at(status), status,
                 Printable(message));
    }
  }
  for (const std::string& failure : report.failures) fmt::print("FAILED: {}\n", failure);
  return report.failures.empty();
}

}  // namespace cuboid::client
