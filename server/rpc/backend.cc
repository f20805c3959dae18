#include "server/rpc/backend.h"

#include <openssl/crypto.h>
#include <strings.h>

#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "grpc/health/v1/health.pb.h"
#include "server/rpc/catalog.h"
#include "server/rpc/inference.h"

namespace cuboid::server {
namespace {

using HealthRequest = grpc::health::v1::HealthCheckRequest;
using HealthResponse = grpc::health::v1::HealthCheckResponse;

enum class Access { kNoToken, kToken, kTokenAndDisk };

using Answer = std::function<Outgoing(const Rope& request)>;

// A call with one small request.
class OneRequestHandler : public Handler {
 public:
  OneRequestHandler(Backend& backend, std::shared_ptr<Call> call)
      : backend_(backend), call_(std::move(call)) {}

  void OnStart() override { call_->Read(); }
  void OnHalfClose() override { Fail(StatusCode::kInvalidArgument, "the call has no request"); }
  void OnTick() override {
    if (!received_ && Clock::now() - started_ > backend_.stall_timeout) {
      Fail(StatusCode::kDeadlineExceeded, "the client sent no request (--stall-timeout)");
    }
  }

 protected:
  Backend& backend_;
  const std::shared_ptr<Call> call_;
  bool received_ = false;

 private:
  const Clock::time_point started_ = Clock::now();
};

class DiskTask final : public Task {
 public:
  DiskTask(Scheduler& disk, std::shared_ptr<Call> call, std::function<Outgoing()> answer)
      : Task(disk), call_(std::move(call)), answer_(std::move(answer)) {}

  Next Advance(const Team& team) noexcept override {
    try {
      team.CheckCancelled();
      call_->WriteAndFinish(answer_());
    } catch (const std::exception& error) {
      call_->Finish(AsError(error));
    }
    return {Next::kSucceeded};
  }

 private:
  std::shared_ptr<Call> call_;
  std::function<Outgoing()> answer_;
};

class UnaryHandler final : public OneRequestHandler {
 public:
  UnaryHandler(Backend& backend, std::shared_ptr<Call> call, Access access, Answer answer)
      : OneRequestHandler(backend, std::move(call)), access_(access), answer_(std::move(answer)) {}

  void OnStart() override {
    if (access_ != Access::kNoToken) backend_.Authenticate(*call_);
    call_->Read();
  }

  void OnMessage(const Rope& message) override {
    received_ = true;
    if (access_ != Access::kTokenAndDisk || message.size() > kMaxEnvelopeBytes) {
      // An oversized request fails at once, in place of waiting with its memory.
      call_->WriteAndFinish(answer_(message));
      return;
    }
    const auto answer = [answer = answer_, message] { return answer(message); };
    backend_.disk.Submit(std::make_shared<DiskTask>(backend_.disk, call_, answer), 0);
  }

 private:
  Access access_;
  Answer answer_;
};

template <typename Message>
Message Parse(const Rope& encoded) {
  Message message;
  MessageSplitter().Split(encoded, message);
  return message;
}

template <typename Request, typename Response>
Method Unary(Backend& backend, std::string path, Access access,
             Response (*function)(Backend&, const Request&)) {
  const Answer answer = [&backend, function](const Rope& request) {
    return Outgoing(function(backend, Parse<Request>(request)));
  };
  return {std::move(path), [&backend, access, answer](std::shared_ptr<Call> call) {
            return std::make_shared<UnaryHandler>(backend, std::move(call), access, answer);
          }};
}

HealthResponse HealthOf(const Backend& backend, const std::string& service) {
  HealthResponse response;
  if (service == "liveness") {
    response.set_status(HealthResponse::SERVING);
  } else if (service.empty() || service == "cuboid.v1.Inference" ||
             service == "inference.GRPCInferenceService") {
    response.set_status(backend.ready() ? HealthResponse::SERVING : HealthResponse::NOT_SERVING);
  } else {
    response.set_status(HealthResponse::SERVICE_UNKNOWN);
  }
  return response;
}

HealthResponse CheckHealth(Backend& backend, const HealthRequest& request) {
  HealthResponse response = HealthOf(backend, request.service());
  if (response.status() == HealthResponse::SERVICE_UNKNOWN) {
    Fail(StatusCode::kNotFound, "there is no service '", request.service(), "'");
  }
  return response;
}

// gRPC's own health service runs on its callback threads, which would compete for the network.
class WatchHandler final : public OneRequestHandler {
 public:
  using OneRequestHandler::OneRequestHandler;

  void OnMessage(const Rope& message) override {
    received_ = true;
    service_ = Parse<HealthRequest>(message).service();
    OnTick();
  }

  void OnTick() override {
    OneRequestHandler::OnTick();
    if (!received_) return;
    const HealthResponse health = HealthOf(backend_, service_);
    if (std::exchange(told_, health.status()) != health.status()) call_->Write(Outgoing(health));
  }

 private:
  std::string service_;
  HealthResponse::ServingStatus told_ = HealthResponse::UNKNOWN;
};

}  // namespace

void Backend::Authenticate(const Call& call) const {
  if (tokens.empty()) return;
  constexpr std::string_view kScheme = "Bearer ";
  const std::string header = call.Header("authorization");
  if (strncasecmp(header.c_str(), kScheme.data(), kScheme.size()) != 0) {
    Fail(StatusCode::kUnauthenticated,
         "this server needs a token, in the header 'authorization: Bearer TOKEN'");
  }
  const std::string given = header.substr(kScheme.size());
  for (const std::string& token : tokens) {
    if (given.size() == token.size() &&
        CRYPTO_memcmp(given.data(), token.data(), token.size()) == 0) {
      return;
    }
  }
  Fail(StatusCode::kUnauthenticated, "the server does not accept this token");
}

std::vector<Service> MakeServices(Backend& backend) {
  const std::string own = "/cuboid.v1.Inference/";
  const std::string open = "/inference.GRPCInferenceService/";
  const std::string health = "/grpc.health.v1.Health/";
  const auto make_watch = [&backend](std::shared_ptr<Call> call) {
    return std::make_shared<WatchHandler>(backend, std::move(call));
  };
  constexpr Access kDisk = Access::kTokenAndDisk;
  return {{{own + "Run", std::bind_front(MakeRunHandler, std::ref(backend))},
           Unary(backend, own + "ListModels", kDisk, catalog::ListModels)},
          {{open + "ModelInfer", std::bind_front(MakeInferHandler, std::ref(backend))},
           {open + "ModelStreamInfer", std::bind_front(MakeStreamInferHandler, std::ref(backend))},
           Unary(backend, open + "ServerLive", Access::kNoToken, catalog::ServerLive),
           Unary(backend, open + "ServerReady", Access::kNoToken, catalog::ServerReady),
           Unary(backend, open + "ModelReady", Access::kNoToken, catalog::ModelReady),
           Unary(backend, open + "ServerMetadata", Access::kToken, catalog::ServerMetadata),
           Unary(backend, open + "ModelMetadata", Access::kToken, catalog::ModelMetadata),
           Unary(backend, open + "ModelConfig", Access::kToken, catalog::ModelConfig),
           Unary(backend, open + "ModelStatistics", kDisk, catalog::ModelStatistics),
           Unary(backend, open + "RepositoryIndex", kDisk, catalog::RepositoryIndex),
           Unary(backend, open + "RepositoryModelLoad", kDisk, catalog::RepositoryModelLoad),
           Unary(backend, open + "RepositoryModelUnload", kDisk, catalog::RepositoryModelUnload)},
          {Unary(backend, health + "Check", Access::kNoToken, CheckHealth),
           {health + "Watch", make_watch}}};
}

}  // namespace cuboid::server
