#include <fmt/core.h>

#include "client/cli/commands.h"
#include "client/cli/terminal.h"
#include "client/unary_call.h"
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

template <typename Response, typename Message>
void CallRepository(const ServerOptions& server, const char* method, const std::string& name) {
  Message request;
  request.set_model_name(name);
  UnaryCall<Response>(Connection(server.client), StrCat("/inference.GRPCInferenceService/", method),
                      request, server.call);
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
  std::string reasons;
  for (const ModelInfo& model : Client(server.client).ListModels(server.call)) {
    rows.push_back({model.name, model.version, model.platform,
                    model.ready ? "ready" : "unavailable", Describe(model.inputs, 0),
                    Describe(model.outputs, 0)});
    for (size_t i = 1; i < std::max(model.inputs.size(), model.outputs.size()); ++i) {
      rows.push_back({"", "", "", "", Describe(model.inputs, i), Describe(model.outputs, i)});
    }
    if (!model.reason.empty()) reasons += Printable(model.name + ": " + model.reason) + '\n';
  }
  fmt::print("{}{}{}", FormatTable(rows, rows[0].size()), reasons.empty() ? "" : "\n", reasons);
}

void CheckHealth(const ServerOptions& server) {
  using grpc::health::v1::HealthCheckResponse;
  const auto response =
      UnaryCall<HealthCheckResponse>(Connection(server.client), "/grpc.health.v1.Health/Check",
                                     grpc::health::v1::HealthCheckRequest(), server.call);
  if (response.status() != HealthCheckResponse::SERVING) {
    Fail(StatusCode::kFailedPrecondition, "the server at ", server.client.server,
         " is not serving");
  }
  fmt::print("serving\n");
}

}  // namespace cuboid::client
