#include "server/rpc/transport.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <latch>
#include <limits>
#include <map>
#include <thread>
#include <utility>

#include "kernels/base/box.h"
#include "server/rpc/grpc_call.h"
#include "server/rpc/log.h"
#include "server/schedule/job.h"

namespace cuboid::server {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kTick(100);
constexpr milliseconds kBusyTick(4);
constexpr int kStreamsPerConnection = 1024;
constexpr int kReflectionThreads = 16;
// The fastest that uploads are assumed to fill memory between two looks at it.
constexpr int64_t kUploadBytesPerMillisecond = int64_t{4} << 20;

// Registers a service's methods as generated code would, but with raw messages.
class RawService final : public grpc::Service {
 public:
  explicit RawService(const server::Service& methods) {
    for (int i = 0; i < std::ssize(methods); ++i) {
      AddMethod(new grpc::internal::RpcServiceMethod(
          methods[i].path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRaw(i);
    }
  }
  using grpc::Service::RequestAsyncBidiStreaming;
};

struct Route {
  RawService* service;
  int index;
  const Method* method;
};

// One completion queue, its thread and its calls.
class NetworkThread {
 public:
  NetworkThread(std::unique_ptr<grpc::ServerCompletionQueue> queue, const TransportOptions& options,
                const std::vector<Route>& routes, Engine& engine)
      : queue_(std::move(queue)), options_(options), routes_(routes), engine_(engine) {}

  // The server must have shut down. Its calls may still have events to come, and gRPC aborts the
  // process if one of those starts an operation on a queue that has shut down.
  ~NetworkThread() {
    if (thread_.joinable()) drained_.wait();
    queue_->Shutdown();
    if (thread_.joinable()) thread_.join();
  }

  void Start() {
    for (size_t route = 0; route < routes_.size(); ++route) Listen(route);
    thread_ = std::thread([this] { Serve(); });
  }

  void AbortCalls() { aborting_ = true; }

 private:
  void Serve() {
    pthread_setname_np(pthread_self(), "cuboid-network");
    Clock::time_point next_tick = Clock::time_point::max();
    while (true) {
      gpr_timespec deadline = gpr_inf_future(GPR_CLOCK_MONOTONIC);
      if (next_tick != Clock::time_point::max()) {
        deadline = gpr_time_add(
            gpr_now(GPR_CLOCK_MONOTONIC),
            gpr_time_from_nanos(std::chrono::nanoseconds(next_tick - Clock::now()).count(),
                                GPR_TIMESPAN));
      }
      void* tag = nullptr;
      bool ok = false;
      const auto outcome = queue_->AsyncNext(&tag, &ok, deadline);
      if (outcome == grpc::CompletionQueue::SHUTDOWN) return;
      const Clock::time_point now = Clock::now();
      if (outcome == grpc::CompletionQueue::GOT_EVENT) {
        Dispatch(*static_cast<GrpcCall::Event*>(tag), ok);
        if (listening_.empty() && calls_.empty()) drained_.count_down();
        next_tick = std::min(next_tick, now + kBusyTick);
      }
      if (now < next_tick) continue;
      next_tick = calls_.empty() ? Clock::time_point::max() : now + Tick();
    }
  }

  void Listen(size_t route) {
    auto call = std::make_shared<GrpcCall>(route);
    routes_[route].service->RequestAsyncBidiStreaming(routes_[route].index, call->context(),
                                                      call->stream(), queue_.get(), queue_.get(),
                                                      call->started_tag());
    listening_.emplace(call.get(), call);
  }

  void Dispatch(GrpcCall::Event event, bool ok) {
    GrpcCall& call = *event.call;
    switch (event.kind) {
      case GrpcCall::Event::kStarted: {
        auto entry = listening_.extract(&call);
        if (!ok) return;
        calls_.insert(std::move(entry));
        call.Start(*routes_[call.method()].method);
        Listen(call.method());
        break;
      }
      case GrpcCall::Event::kRead:
        call.OnRead(ok, [this](const Rope& message) { return Screen(message); });
        break;
      case GrpcCall::Event::kWritten:
        call.OnWritten(ok);
        break;
      case GrpcCall::Event::kDone:
        call.OnDone();
        break;
    }
    if (call.settled()) calls_.erase(&call);
  }

  Rope Screen(const Rope& message) const {
    if (message.size() > options_.max_message_bytes) {
      Fail(StatusCode::kResourceExhausted, "the message is ", ReadableBytes(message.size()),
           ", and one may be at most ", ReadableBytes(options_.max_message_bytes),
           " (--max-message-size, by default a quarter of --memory-limit). The streaming API, "
           "cuboid.v1.Inference/Run, takes tensors of any size in chunks");
    }
    if (!IsCompressed(message)) return message;
    const int64_t room = std::max(engine_.MakeRoom(options_.max_message_bytes), kChunkBytes);
    return Inflate(message, std::min(options_.max_message_bytes, room));
  }

  // Returns the time until the next tick.
  Clock::duration Tick() {
    std::vector<std::pair<Clock::time_point, GrpcCall*>> readers;
    for (const auto& [call, owner] : calls_) {
      if (aborting_) call->Abort({StatusCode::kUnavailable, "the server has shut down"});
      call->Tick(options_.stall_timeout);
      if (const auto since = call->reading_since()) readers.emplace_back(*since, call);
    }
    if (readers.empty()) return kTick;
    const int64_t room = engine_.MakeRoom(0);
    if (room < 0 && engine_.UploadsTakeMemory()) ShedUpload(readers);
    return std::clamp(milliseconds(room / kUploadBytesPerMillisecond), milliseconds(1), kTick);
  }

  // gRPC buffers a whole message before it tells anyone its size, so no reservation can cover one
  // that is arriving. When those fill the memory, the newest goes.
  void ShedUpload(const std::vector<std::pair<Clock::time_point, GrpcCall*>>& readers) const {
    const auto victim = std::max_element(readers.begin(), readers.end(), [](auto& a, auto& b) {
      return std::pair(a.second->expects_large_message(), a.first) <
             std::pair(b.second->expects_large_message(), b.first);
    });
    victim->second->Abort(
        {StatusCode::kResourceExhausted,
         StrCat("the messages that are arriving do not fit the server's ",
                ReadableBytes(engine_.memory().limit), " (--memory-limit); one may be at most ",
                ReadableBytes(options_.max_message_bytes),
                ". Retry later, or use the streaming API, cuboid.v1.Inference/Run")});
  }

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const TransportOptions& options_;
  const std::vector<Route>& routes_;
  Engine& engine_;
  std::map<GrpcCall*, std::shared_ptr<GrpcCall>> listening_;
  std::map<GrpcCall*, std::shared_ptr<GrpcCall>> calls_;
  std::atomic<bool> aborting_ = false;
  std::latch drained_{1};
  std::thread thread_;
};

std::shared_ptr<grpc::ServerCredentials> Credentials(const TransportOptions& options) {
  if (options.tls_certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls(
      options.tls_client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                    : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = options.tls_client_ca;
  tls.pem_key_cert_pairs.push_back({options.tls_key, options.tls_certificate});
  return grpc::SslServerCredentials(tls);
}

void Configure(grpc::ServerBuilder& builder, const TransportOptions& options,
               const MemoryShares& memory) {
  const auto set = [&builder](const char* name, int64_t value) {
    builder.AddChannelArgument(
        name, static_cast<int>(std::min<int64_t>(value, std::numeric_limits<int>::max())));
  };
  set(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Left to itself, gRPC widens every stream's window to many megabytes that nothing counts.
  set(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  set(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kReadAheadBytes);
  set(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kReadAheadBytes);
  set(GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsPerConnection);
  // NetworkThread::Screen does these two: sooner for the second, and with a message that helps.
  builder.SetMaxReceiveMessageSize(-1);
  set(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  // Pings find a peer that has vanished while its request computes.
  set(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  set(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  set(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  set(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  set(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  if (options.max_connection_age > Clock::duration::zero()) {
    set(GRPC_ARG_MAX_CONNECTION_AGE_MS, options.max_connection_age / milliseconds(1));
  }
  // A last resort, which cancels streams at random.
  grpc::ResourceQuota quota;
  builder.SetResourceQuota(quota.Resize(memory.limit).SetMaxThreads(kReflectionThreads));
}

}  // namespace

class Transport::Implementation {
 public:
  Implementation(TransportOptions options, std::vector<Service> services, Engine& engine)
      : options_(std::move(options)), services_(std::move(services)) {
    gpr_set_log_function([](gpr_log_func_args* entry) {
      Log(entry->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning : LogLevel::kDebug, "grpc",
          {{"message", entry->message}});
    });
    // Protobuf would complain of clients' malformed text straight to standard error.
    google::protobuf::SetLogHandler(nullptr);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    Configure(builder, options_, engine.memory());
    builder.AddListeningPort(options_.address, Credentials(options_), &port_);
    for (const Service& methods : services_) {
      RawService& service = raw_services_.emplace_back(methods);
      builder.RegisterService(&service);
      for (int i = 0; i < std::ssize(methods); ++i) routes_.push_back({&service, i, &methods[i]});
    }
    for (int i = 0; i < options_.threads; ++i) {
      threads_.emplace_back(builder.AddCompletionQueue(), options_, routes_, engine);
    }
    server_ = builder.BuildAndStart();
    if (!server_) {
      Fail(StatusCode::kUnavailable, "cannot listen on ", options_.address,
           ": the port is in use or the address is not this machine's (change --listen)",
           options_.tls_certificate.empty()
               ? ""
               : ", or --tls-cert, --tls-key and --tls-client-ca are not matching PEM files");
    }
    for (NetworkThread& thread : threads_) thread.Start();
  }

  ~Implementation() {
    for (NetworkThread& thread : threads_) thread.AbortCalls();
    server_->Shutdown(std::chrono::system_clock::now() + 3 * kTick);
    threads_.clear();  // The events that they drain still refer to the server.
  }

  int port() const { return port_; }

 private:
  const TransportOptions options_;
  const std::vector<Service> services_;
  std::deque<RawService> raw_services_;
  std::vector<Route> routes_;
  std::deque<NetworkThread> threads_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

Transport::Transport(const TransportOptions& options, const std::vector<Service>& services,
                     Engine& engine)
    : implementation_(std::make_unique<Implementation>(options, services, engine)) {}

Transport::~Transport() = default;

int Transport::port() const { return implementation_->port(); }

}  // namespace cuboid::server
