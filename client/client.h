// Calls a Cuboid server over its streaming API. This is the library's only public header.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "kernels/base/box.h"
#include "kernels/base/status.h"
#include "kernels/base/tensor.h"

namespace cuboid::client {

struct ClientOptions {
  // HOST:PORT, or several with commas between. Calls take turns among all their addresses.
  std::string server = "127.0.0.1:8001";
  // TLS with the system's authorities. Any of the four settings below turns TLS on as well.
  bool tls = false;
  // Paths of PEM files: the authority to trust, and this client's identity for mutual TLS.
  std::string tls_ca;
  std::string tls_cert;
  std::string tls_key;
  // The name to expect in the server's certificate, if not the first host in `server`.
  std::string tls_server_name;
  // A bearer token.
  std::string token;
  // How many times a call starts over when its server is unreachable or goes away.
  int retries = 4;
};

// Fills `out` with the elements of `box`, row-major. A retry asks for the same boxes again.
using BoxReader = std::function<void(const Box& box, std::byte* out)>;

struct Input {
  std::string name;
  // With `read`, only the spec is used. Otherwise the data must stay valid until Run returns.
  ConstTensorView tensor;
  BoxReader read;
};

struct Request {
  std::string model;
  std::vector<Input> inputs;
  // As text: "2,2,2", "0.25", "true".
  std::map<std::string, std::string> parameters;
  // The outputs wanted. Empty for all.
  std::vector<std::string> outputs;
  // Empty for the newest.
  std::string version;
  // Appears in the server's log.
  std::string id;
};

struct TensorInfo {
  std::string name;
  TensorSpec spec;

  bool operator==(const TensorInfo&) const = default;
};

struct Progress {
  int64_t sent_bytes = 0;
  int64_t input_bytes = 0;
  int64_t received_bytes = 0;
  int64_t output_bytes = 0;
};

struct CallOptions {
  // For the whole call, retries included.
  std::optional<std::chrono::milliseconds> timeout;
  // A stop request ends the call with CANCELLED, and the server's work with it.
  std::stop_token stop;
};

// Callbacks run on the thread that called Run. One that throws cancels the call, and Run rethrows.
struct RunOptions {
  CallOptions call;
  // The caller's own memory for outputs, by name. Type and shape must match the result's.
  std::map<std::string, TensorView> into;
  // The server took the request. A retry calls this again and then delivers every chunk anew.
  std::function<void(const std::vector<TensorInfo>& outputs)> on_accept;
  // A box of outputs[output], row-major and valid during the callback. Results are then not kept.
  std::function<void(size_t output, const Box& box, const std::byte* data)> on_chunk;
  std::function<void(const Progress&)> on_progress;
};

struct Result {
  // The outputs that went neither to `into` nor to `on_chunk`.
  std::map<std::string, Tensor> outputs;
  std::string version;
  std::chrono::microseconds queue_time{0};
  std::chrono::microseconds compute_time{0};
};

struct ModelInfo {
  std::string name;
  std::string version;
  // "builtin" or "onnx".
  std::string platform;
  bool ready = false;
  // Why the model is not ready, or why its last reload failed.
  std::string reason;
  // In these shapes, -1 stands for any size.
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
};

class Connection;

// Thread-safe. Connects on first use, and copies share the connections. Failures are cuboid::Error.
class Client {
 public:
  explicit Client(const ClientOptions& options = {});

  // Uploads and downloads at the same time, and returns once every result has arrived.
  Result Run(const Request& request, const RunOptions& options = {}) const;

  std::vector<ModelInfo> ListModels(const CallOptions& options = {}) const;

 private:
  std::shared_ptr<const Connection> connection_;
};

}  // namespace cuboid::client
