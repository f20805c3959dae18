#include "client/load/workload.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "client/box_copy.h"
#include "client/formats/convert.h"
#include "client/receiver.h"
#include "client/unary_call.h"
#include "inference/grpc_service.pb.h"

namespace cuboid::client {
namespace {

constexpr std::array<const char*, 17> kStatusNames = {
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};

std::vector<double> ToDoubles(const std::byte* data, DataType type, int64_t count) {
  std::vector<double> values(count);
  Convert(data, type, reinterpret_cast<std::byte*>(values.data()), DataType::kFp64, count);
  return values;
}

}  // namespace

class ExpectedOutput {
 public:
  explicit ExpectedOutput(const TensorSpec& spec)
      : tensor_(spec), strides_(DenseStrides(spec.shape, SizeOf(spec.type))) {}

  void Store(const Box& box, const std::byte* data) {
    const DataType type = tensor_.spec().type;
    UnpackBox(data, box, SizeOf(type), tensor_.data(), strides_);
    for (const double value : ToDoubles(data, type, ElementCount(box.shape))) {
      if (std::isfinite(value)) largest_ = std::max(largest_, std::abs(value));
    }
  }

  // Replicas may round differently, so floats need only be close.
  bool Matches(const Box& box, const std::byte* data) const {
    const DataType type = tensor_.spec().type;
    const int64_t count = ElementCount(box.shape);
    const int64_t bytes = count * SizeOf(type);
    if (count == 0) return true;
    const std::byte* expected = tensor_.data() + ByteOffset(box, strides_);
    std::vector<std::byte> packed;
    if (RunBytes(box.shape, strides_, SizeOf(type)) != bytes) {
      packed.resize(bytes);
      PackBox(tensor_.data(), strides_, box, SizeOf(type), packed.data());
      expected = packed.data();
    }
    if (std::memcmp(expected, data, bytes) == 0) return true;
    if (!IsFloat(type)) return false;
    const double tolerance = largest_ * (SizeOf(type) == 2 ? 1e-2 : 1e-4);
    const std::vector<double> wanted = ToDoubles(expected, type, count);
    const std::vector<double> got = ToDoubles(data, type, count);
    return std::equal(wanted.begin(), wanted.end(), got.begin(), [&](double a, double b) {
      return a == b || std::abs(a - b) <= tolerance || (std::isnan(a) && std::isnan(b));
    });
  }

 private:
  Tensor tensor_;
  Shape strides_;
  double largest_ = 0;
};

namespace {

// Serialized once, so that each call only shares the bytes.
grpc::Slice EncodeOip(const Request& request, int64_t bytes) {
  Require(bytes < std::numeric_limits<int32_t>::max() - kChunkBytes, "the inputs hold ", bytes,
          " bytes, too many for one message; use --api stream");
  inference::ModelInferRequest message;
  message.set_model_name(request.model);
  message.set_model_version(request.version);
  for (const auto& [key, value] : request.parameters) {
    (*message.mutable_parameters())[key].set_string_param(value);
  }
  for (const auto& [name, tensor, read] : request.inputs) {
    auto& input = *message.add_inputs();
    input.set_name(name);
    input.set_datatype(std::string(Name(tensor.spec.type)));
    input.mutable_shape()->Assign(tensor.spec.shape.begin(), tensor.spec.shape.end());
    message.add_raw_input_contents(tensor.data, tensor.spec.bytes());
  }
  return {message.SerializeAsString()};
}

// Presents a unary reply as a stream with one chunk for each output.
Result DeliverOip(const inference::ModelInferResponse& response, const RunOptions& options) {
  std::vector<TensorInfo> outputs;
  CheckReply([&] {
    Require(response.outputs_size() == response.raw_output_contents_size(),
            "it lacks raw contents");
    for (int i = 0; i < response.outputs_size(); ++i) {
      const auto& output = response.outputs(i);
      const std::optional<DataType> type = DataTypeFromName(output.datatype());
      if (!type) Fail(StatusCode::kInvalidArgument, "it has the type ", output.datatype());
      outputs.push_back({output.name(), {*type, {output.shape().begin(), output.shape().end()}}});
      Require(outputs.back().spec.bytes() == std::ssize(response.raw_output_contents(i)),
              "the contents of ", output.name(), " do not fit its shape");
    }
  });
  options.on_accept(outputs);
  for (int i = 0; i < response.outputs_size(); ++i) {
    options.on_chunk(i, WholeBox(outputs[i].spec.shape),
                     reinterpret_cast<const std::byte*>(response.raw_output_contents(i).data()));
  }
  const auto time = [&](const char* name) {
    const auto found = response.parameters().find(name);
    return std::chrono::microseconds(
        found == response.parameters().end() ? 0 : found->second.int64_param());
  };
  return {.queue_time = time("queue_us"), .compute_time = time("compute_us")};
}

}  // namespace

struct Workload::Variant {
  std::vector<Tensor> inputs;
  Request request;
  grpc::Slice oip_request;
  std::vector<TensorInfo> outputs;
  std::vector<ExpectedOutput> expected;
};

Workload::Workload(const ClientOptions& client, CallOptions call, Api api, int connections,
                   bool check)
    : call_(std::move(call)), check_(check) {
  for (int i = 0; i < connections; ++i) {
    if (api == Api::kStream) stream_clients_.emplace_back(client);
    if (api == Api::kOip) oip_connections_.push_back(std::make_unique<Connection>(client));
  }
}

Workload::~Workload() = default;

void Workload::Add(const Request& request) {
  auto variant = std::make_unique<Variant>(Variant{.request = request});
  request_bytes_ = 0;
  for (Input& input : variant->request.inputs) {
    request_bytes_ += input.tensor.spec.bytes();
    if (!input.read) continue;
    Tensor& tensor = variant->inputs.emplace_back(input.tensor.spec);
    input.read(WholeBox(tensor.spec().shape), tensor.data());
    input = {input.name, tensor.view()};
  }
  if (!oip_connections_.empty()) variant->oip_request = EncodeOip(variant->request, request_bytes_);

  RunOptions options{.call = call_};
  options.on_accept = [&](const std::vector<TensorInfo>& outputs) {
    variant->outputs = outputs;
    variant->expected.clear();
    reply_bytes_ = 0;
    for (const TensorInfo& output : outputs) {
      reply_bytes_ += output.spec.bytes();
      if (check_) variant->expected.emplace_back(output.spec);
    }
  };
  options.on_chunk = [&](size_t output, const Box& box, const std::byte* data) {
    if (check_) variant->expected[output].Store(box, data);
  };
  Send(*variant, 0, options);
  variants_.push_back(std::move(variant));
}

Result Workload::Send(const Variant& variant, size_t connection, const RunOptions& options) const {
  if (!stream_clients_.empty()) {
    return stream_clients_[connection % stream_clients_.size()].Run(variant.request, options);
  }
  return DeliverOip(UnaryCall<inference::ModelInferResponse>(
                        *oip_connections_[connection % oip_connections_.size()],
                        "/inference.GRPCInferenceService/ModelInfer",
                        grpc::ByteBuffer(&variant.oip_request, 1), options.call),
                    options);
}

Outcome Workload::TimeOneCall(int64_t number) const {
  // Each connection sends every variant in turn.
  const size_t connections = stream_clients_.size() + oip_connections_.size();
  const Variant& variant =
      *variants_[(number + number / (connections * variants_.size())) % variants_.size()];
  std::optional<LoadClock::time_point> first_chunk;
  RunOptions options{.call = call_};
  options.on_accept = [&](const std::vector<TensorInfo>& outputs) {
    if (outputs != variant.outputs) Fail(StatusCode::kDataLoss, "the outputs' shapes changed");
  };
  options.on_chunk = [&](size_t output, const Box& box, const std::byte* data) {
    if (!first_chunk) first_chunk = LoadClock::now();
    if (check_ && !variant.expected[output].Matches(box, data)) {
      Fail(StatusCode::kDataLoss, "the values of '", variant.outputs[output].name,
           "' differ from the first reply's, in the box at ", box.offset);
    }
  };
  try {
    const Result result = Send(variant, number, options);
    return {.first_chunk = first_chunk.value_or(LoadClock::now()),
            .queue_time = result.queue_time,
            .compute_time = result.compute_time};
  } catch (const Error& error) {
    const auto code = static_cast<size_t>(error.code());
    if (error.code() == StatusCode::kDataLoss) return {kWrongReply, error.what()};
    return {code < kStatusNames.size() ? kStatusNames[code] : "UNKNOWN", error.what()};
  } catch (const std::exception& error) {
    return {"UNKNOWN", error.what()};
  }
}

}  // namespace cuboid::client
