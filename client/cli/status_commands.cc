#include <fmt/core.h>

#include "client/cli/commands.h"
#include "client/cli/terminal.h"
#include "client/unary_call.h"
#include "cuboid/v1/cuboid.pb.h"
#include "grpc/health/v1/health.pb.h"
#include "inference/grpc_service.pb.h"

namespace cuboid::client {
namespace {

std::string Describe(const std::vector<TensorInfo>& tensors, size_t index) {
  if (index >= tensors.size()) return "";
  const auto& [name, spec] = tensors[index];
  std::vector<std::string> sizes;
  for (const int64_t size : spec.shape) sizes.push_back(size < 0 ? "?" : StrCat(size));
  return StrCat(name, " ", spec.type, " ", sizes);
}

// What does not fit the table: a pipeline's names, and why a model is not ready.
std::string Notes(const ModelInfo& model) {
  std::string notes;
  const auto add = [&](const char* what, const std::map<uint32_t, std::string>& names) {
    std::string list;
    for (const auto& [index, name] : names)
      list += StrCat(list.empty() ? "" : ", ", index, " ", name);
    if (!list.empty()) notes += Printable(StrCat(model.name, " ", what, ": ", list)) + '\n';
  };
  std::map<uint32_t, std::string> channels;
  for (const std::string& name : model.channel_names) channels.emplace(channels.size(), name);
  add("channels", channels);
  add("labels", model.label_names);
  if (!model.reason.empty()) notes += Printable(model.name + ": " + model.reason) + '\n';
  return notes;
}

template <typename Response, typename Message>
void CallRepository(const ServerOptions& server, const char* method, const std::string& name) {
  Message request;
  request.set_model_name(name);
  UnaryCall<Response>(Connection(server.client), StrCat("/inference.GRPCInferenceService/", method),
                      Serialize(request), server.call);
}

}  // namespace

void ChangeModels(const ServerOptions& server, const ModelsCommand& command) {
  // Unloading first makes room.
  for (const std::string& name : command.unload) {
    CallRepository<inference::RepositoryModelUnloadResponse,
                   inference::RepositoryModelUnloadRequest>(server, "RepositoryModelUnload", name);
  }
  for (const std::string& name : command.load) {
    CallRepository<inference::RepositoryModelLoadResponse, inference::RepositoryModelLoadRequest>(
        server, "RepositoryModelLoad", name);
  }
}

void PrintModels(const ServerOptions& server) {
  std::vector<std::vector<std::string>> rows = {
      {"NAME", "VERSION", "KIND", "STATE", "INPUTS", "OUTPUTS"}};
  std::string notes;
  for (const ModelInfo& model : Client(server.client).ListModels(server.call)) {
    rows.push_back({model.name, model.version, model.platform,
                    model.ready ? "ready" : "unavailable", Describe(model.inputs, 0),
                    Describe(model.outputs, 0)});
    for (size_t i = 1; i < std::max(model.inputs.size(), model.outputs.size()); ++i) {
      rows.push_back({"", "", "", "", Describe(model.inputs, i), Describe(model.outputs, i)});
    }
    notes += Notes(model);
  }
  fmt::print("{}{}{}", FormatTable(rows, rows[0].size()), notes.empty() ? "" : "\n", notes);
}

std::optional<ServerFacts> AskServerFacts(const ServerOptions& server) {
  const auto response = UnaryCall<v1::ListModelsResponse>(
      Connection(server.client), "/cuboid.v1.Inference/ListModels",
      Serialize(v1::ListModelsRequest()), server.call);
  if (!response.has_server()) return std::nullopt;
  const v1::ServerInfo& info = response.server();
  return ServerFacts{info.version(), info.threads(), info.workers(), info.isa(),
                     info.memory_limit()};
}

void CheckHealth(const ServerOptions& server) {
  using grpc::health::v1::HealthCheckResponse;
  const auto response = UnaryCall<HealthCheckResponse>(
      Connection(server.client), "/grpc.health.v1.Health/Check",
      Serialize(grpc::health::v1::HealthCheckRequest()), server.call);
  if (response.status() != HealthCheckResponse::SERVING) {
    Fail(StatusCode::kFailedPrecondition, "the server at ", server.client.server,
         " is not serving");
  }
  fmt::print("serving\n");
}

}  // namespace cuboid::client
