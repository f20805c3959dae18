// What Cuboid adds to gRPC: calls that compute next to nothing, in turns with a bare echo service.
// Each server is a process of its own on loopback. Exits with 1 if a ratio is over its target.
#include <grpcpp/grpcpp.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <regex>
#include <thread>

#include "client/client.h"
#include "echo.grpc.pb.h"
#include "inference/grpc_service.grpc.pb.h"

namespace cuboid::bench {
namespace {

class EchoService : public Echo::Service {
  grpc::Status Unary(grpc::ServerContext* /*context*/, const Payload* in, Payload* out) override {
    *out = *in;
    return grpc::Status::OK;
  }

  grpc::Status Stream(grpc::ServerContext* /*context*/,
                      grpc::ServerReaderWriter<Payload, Payload>* stream) override {
    for (Payload payload; stream->Read(&payload);) stream->Write(payload);
    return grpc::Status::OK;
  }
};

void ServeEcho() {
  EchoService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  const auto server = builder.RegisterService(&service).BuildAndStart();
  std::fprintf(stderr, "listening on 127.0.0.1:%d\n", port);
  server->Wait();
}

// Create these before gRPC starts any thread.
class ServerProcess {
 public:
  explicit ServerProcess(const std::function<void()>& serve) : log_(std::tmpfile()), pid_(fork()) {
    Require(log_ != nullptr && pid_ >= 0, "cannot start a server");
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(fileno(log_), STDOUT_FILENO);
      dup2(fileno(log_), STDERR_FILENO);
      serve();
      _exit(1);
    }
    const std::regex listening(R"(listening on (127\.0\.0\.1:\d+)\D)");
    std::array<char, 4096> text{};
    std::cmatch match;
    while (pread(fileno(log_), text.data(), text.size() - 1, 0) <= 0 ||
           !std::regex_search(text.data(), match, listening)) {
      Require(waitpid(pid_, nullptr, WNOHANG) == 0, "a server did not start: ", text.data());
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    address_ = match[1];
  }
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  const std::string& address() const { return address_; }
  std::shared_ptr<grpc::Channel> Connect() const {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // As in Cuboid's client.
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    return grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments);
  }

 private:
  std::FILE* log_;
  pid_t pid_;
  std::string address_;
};

struct Contender {
  const char* name;
  // Must leave a copy of the input in the output.
  std::function<void()> call;
  // The most that its time may be, as a multiple of the first contender's.
  double target = 0;
  std::vector<double> microseconds;
};

struct Tensors {
  Tensor input;
  Tensor output;

  explicit Tensors(const Shape& shape) : input({DataType::kInt32, shape}), output(input.spec()) {
    std::iota(input.values<int32_t>().begin(), input.values<int32_t>().end(), 1);
  }
  int64_t bytes() const { return input.spec().bytes(); }
};

bool Compare(const char* title, Tensors& tensors, std::vector<Contender> contenders, int rounds,
             int calls_per_turn) {
  constexpr int kWarmUpRounds = 2;
  for (int round = -kWarmUpRounds; round < rounds; ++round) {
    for (Contender& contender : contenders) {
      for (int call = 0; call < calls_per_turn; ++call) {
        std::memset(tensors.output.data(), 0, tensors.bytes());
        const auto start = std::chrono::steady_clock::now();
        contender.call();
        const std::chrono::duration<double, std::micro> time =
            std::chrono::steady_clock::now() - start;
        if (round >= 0) contender.microseconds.push_back(time.count());
        Require(std::memcmp(tensors.input.data(), tensors.output.data(), tensors.bytes()) == 0,
                contender.name, " gave a wrong reply");
      }
    }
  }
  std::printf("\n%-32s %12s %12s %7s %7s\n", title, "median us", "best us", "ratio", "target");
  const auto median = [](const Contender& c) { return c.microseconds[c.microseconds.size() / 2]; };
  bool met = true;
  for (Contender& contender : contenders) {
    std::sort(contender.microseconds.begin(), contender.microseconds.end());
    const double ratio = median(contender) / median(contenders[0]);
    std::printf("%-32s %12.1f %12.1f %7.2f", contender.name, median(contender),
                contender.microseconds[0], ratio);
    const bool missed = contender.target > 0 && ratio > contender.target;
    if (contender.target > 0) std::printf(" %7.2f%s", contender.target, missed ? "  missed" : "");
    std::printf("\n");
    met = met && !missed;
  }
  return met;
}

std::function<void()> IdentityTranspose(const client::Client& cuboid, Tensors& tensors) {
  const client::Request request{
      "transpose", {{"input", tensors.input.view()}}, {{"perm", "0,1,2"}}};
  const client::RunOptions options{.into = {{"output", tensors.output.mutable_view()}}};
  return [=] { cuboid.Run(request, options); };
}

bool CompareTinyCalls(Echo::Stub& echo, const ServerProcess& server) {
  Tensors tensors({2, 2, 2});
  const auto keep = [&](const grpc::Status& status, const std::string& data) {
    Require(status.ok() && std::ssize(data) == tensors.bytes(), status.error_message());
    std::memcpy(tensors.output.data(), data.data(), data.size());
  };
  Payload payload;
  payload.set_data(tensors.input.data(), tensors.bytes());
  const auto unary_echo = [&] {
    grpc::ClientContext context;
    Payload reply;
    const grpc::Status status = echo.Unary(&context, payload, &reply);
    keep(status, reply.data());
  };

  inference::GRPCInferenceService::Stub oip(server.Connect());
  inference::ModelInferRequest request;
  request.set_model_name("transpose");
  (*request.mutable_parameters())["perm"].set_string_param("0,1,2");
  auto& input = *request.add_inputs();
  input.set_name("input");
  input.set_datatype("INT32");
  for (const int64_t size : tensors.input.spec().shape) input.add_shape(size);
  request.add_raw_input_contents(payload.data());
  const auto infer = [&] {
    grpc::ClientContext context;
    inference::ModelInferResponse reply;
    const grpc::Status status = oip.ModelInfer(&context, request, &reply);
    keep(status, reply.raw_output_contents().empty() ? "" : reply.raw_output_contents(0));
  };

  const client::Client cuboid({.server = server.address()});
  return Compare("32 bytes", tensors,
                 {{"unary echo", unary_echo},
                  {"cuboid.v1 Run", IdentityTranspose(cuboid, tensors), 2},
                  {"ModelInfer", infer, 2}},
                 40, 100);
}

bool CompareStreams(Echo::Stub& echo, const ServerProcess& server) {
  Tensors tensors({128, 512, 512});
  const auto streamed_echo = [&] {
    grpc::ClientContext context;
    const auto stream = echo.Stream(&context);
    std::thread writer([&] {
      Payload payload;
      for (int64_t sent = 0; sent < tensors.bytes(); sent += kChunkBytes) {
        payload.mutable_data()->assign(reinterpret_cast<const char*>(tensors.input.data()) + sent,
                                       kChunkBytes);
        stream->Write(payload);
      }
      stream->WritesDone();
    });
    std::byte* next = tensors.output.data();
    for (Payload reply; stream->Read(&reply); next += reply.data().size()) {
      std::memcpy(next, reply.data().data(), reply.data().size());
    }
    writer.join();
    Require(stream->Finish().ok(), "the echo failed");
  };
  const client::Client cuboid({.server = server.address()});
  return Compare("128 MiB in chunks of 1 MiB", tensors,
                 {{"streamed echo", streamed_echo},
                  {"cuboid.v1 Run", IdentityTranspose(cuboid, tensors), 1.5}},
                 11, 1);
}

}  // namespace
}  // namespace cuboid::bench

int main() try {
  namespace bench = cuboid::bench;
  const std::string program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("cuboid-server");
  const bench::ServerProcess echo_server(bench::ServeEcho);
  const bench::ServerProcess server([&] {
    execl(program.c_str(), program.c_str(), "--listen", "127.0.0.1:0", nullptr);
    std::perror(program.c_str());
  });
  bench::Echo::Stub echo(echo_server.Connect());
  const bool tiny = bench::CompareTinyCalls(echo, server);
  const bool streams = bench::CompareStreams(echo, server);
  return tiny && streams ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "rpc_bench: %s\n", error.what());
  return 2;
}
