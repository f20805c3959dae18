// The library against a scripted server, which can misbehave in ways that the real one does not.
#include "client/client.h"

#include <gmock/gmock.h>
#include <grpcpp/grpcpp.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "cuboid/v1/cuboid.grpc.pb.h"

namespace cuboid::client {
namespace {

using ::testing::HasSubstr;
using Stream = grpc::ServerReaderWriter<v1::RunResponse, v1::RunRequest>;
using Script = std::function<grpc::Status(grpc::ServerContext&, const v1::RunHeader&, Stream&)>;

class ScriptedServer : public v1::Inference::Service {
 public:
  explicit ScriptedServer(Script script) : script_(std::move(script)) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    server_ = builder.RegisterService(this).BuildAndStart();
  }

  grpc::Status Run(grpc::ServerContext* context, Stream* stream) override {
    ++calls_;
    v1::RunRequest first;
    stream->Read(&first);
    return script_(*context, first.header(), *stream);
  }

  std::string address() const { return StrCat("127.0.0.1:", port_); }
  Client client() const { return Client({.server = address()}); }
  int calls() const { return calls_; }

 private:
  Script script_;
  int port_ = 0;
  std::atomic<int> calls_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

v1::RunResponse Acceptance(v1::DataType type, const Shape& shape) {
  v1::RunResponse response;
  v1::TensorInfo& output = *response.mutable_acceptance()->add_outputs();
  output.set_name("y");
  output.set_type(type);
  output.mutable_shape()->Assign(shape.begin(), shape.end());
  return response;
}

void AddChunk(v1::RunResponse& response, const Box& box, const std::string& data) {
  v1::Chunk& chunk = *response.add_chunks();
  chunk.mutable_offset()->Assign(box.offset.begin(), box.offset.end());
  chunk.mutable_shape()->Assign(box.shape.begin(), box.shape.end());
  chunk.set_data(data);
}

// Asks for the first input in the given boxes, and returns each before it reads the next.
Script Echo(const Shape& box_shape, const AxisOrder& order) {
  return [=](grpc::ServerContext&, const v1::RunHeader& header, Stream& stream) {
    const v1::Input& input = header.inputs(0);
    const Shape shape(input.shape().begin(), input.shape().end());
    v1::RunResponse response = Acceptance(input.type(), shape);
    if (input.data().empty()) {
      v1::Upload& upload = *response.mutable_acceptance()->add_uploads();
      upload.mutable_box_shape()->Assign(box_shape.begin(), box_shape.end());
      upload.mutable_axis_order()->Assign(order.begin(), order.end());
    } else {
      AddChunk(response, WholeBox(shape), input.data());
    }
    stream.Write(response);
    const BoxGrid grid(shape, box_shape, order);
    v1::RunRequest request;
    for (int64_t index = 0; stream.Read(&request); ++index) {
      const auto& offset = request.chunk().offset();
      EXPECT_EQ(Shape(offset.begin(), offset.end()), grid[index].offset);
      response.Clear();
      *response.add_chunks() = request.chunk();
      stream.Write(response);
    }
    response.Clear();
    response.mutable_summary()->set_compute_us(7);
    stream.Write(response);
    return grpc::Status::OK;
  };
}

Script Reply(const v1::RunResponse& response) {
  return [=](grpc::ServerContext&, const v1::RunHeader&, Stream& stream) {
    stream.Write(response);
    return grpc::Status::OK;
  };
}

grpc::Status Hang(grpc::ServerContext& context, const v1::RunHeader& /*header*/, Stream& stream) {
  stream.Write(Acceptance(v1::DATA_TYPE_UINT8, {1}));
  while (!context.IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return grpc::Status::CANCELLED;
}

Tensor Ramp(const Shape& shape) {
  Tensor tensor({DataType::kInt32, shape});
  std::iota(tensor.values<int32_t>().begin(), tensor.values<int32_t>().end(), 0);
  return tensor;
}

Request RequestFor(const Tensor& tensor) { return {"echo", {{"x", tensor.view()}}}; }

bool Same(const Tensor& a, const Tensor& b) {
  return a.spec() == b.spec() && std::memcmp(a.data(), b.data(), a.spec().bytes()) == 0;
}

Error FailureOf(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  return {StatusCode::kOk, "it succeeded"};
}

TEST(Client, FollowsAnyUploadOrderAndPlacesAnyBoxes) {
  std::mt19937 random(1);
  const Tensor input = Ramp({23, 41, 9, 37});
  ASSERT_GT(input.spec().bytes(), kChunkBytes);  // Or it would ride in the header.
  for (int round = 0; round < 12; ++round) {
    AxisOrder order = IdentityOrder(4);
    std::shuffle(order.begin(), order.end(), random);
    Shape box = input.spec().shape;
    for (int64_t& size : box) size = random() % 2 == 0 ? size : size / (1 + random() % 4);
    const ScriptedServer server(Echo(box, order));
    const Result result = server.client().Run(RequestFor(input));
    EXPECT_TRUE(Same(result.outputs.at("y"), input)) << StrCat(box, order);
    EXPECT_EQ(result.compute_time.count(), 7);
  }
}

TEST(Client, SmallInputsRideInTheHeaderEvenBehindLargeOnes) {
  const ScriptedServer server(
      [](grpc::ServerContext& context, const v1::RunHeader& header, Stream&) {
        EXPECT_TRUE(header.follows_upload_order());
        EXPECT_EQ(header.inputs(0).data().size(), 0);
        EXPECT_EQ(header.inputs(1).data().size(), 12);
        EXPECT_EQ(header.parameters().at("strides").text(), "2");
        EXPECT_EQ(context.client_metadata().find("authorization")->second, "Bearer sesame");
        return grpc::Status(grpc::INVALID_ARGUMENT, "no thanks");
      });
  const Tensor large = Ramp({kChunkBytes / 4});
  const Tensor small = Ramp({3});
  const Error error = FailureOf([&] {
    Client({.server = server.address(), .token = "sesame"})
        .Run({"m", {{"x", large.view()}, {"shape", small.view()}}, {{"strides", "2"}}});
  });
  EXPECT_EQ(error.code(), StatusCode::kInvalidArgument);
  EXPECT_STREQ(error.what(), "no thanks");
  EXPECT_EQ(server.calls(), 1);
}

// Far more than the transport buffers, so a client that only wrote would never finish.
TEST(Client, StreamsFromAReaderToACallbackWithProgress) {
  const ScriptedServer server(Echo({1, 1 << 20}, {0, 1}));
  const TensorSpec spec{DataType::kUint8, {96, 1 << 20}};
  const auto read = [](const Box& box, std::byte* out) {
    std::memset(out, static_cast<int>(box.offset[0]), box.shape[1]);
  };
  std::vector<int> rows;
  Progress last;
  RunOptions options;
  options.on_chunk = [&](size_t, const Box& box, const std::byte* data) {
    rows.push_back(static_cast<int>(data[box.shape[1] - 1]));
  };
  options.on_progress = [&](const Progress& progress) { last = progress; };
  EXPECT_TRUE(server.client().Run({"echo", {{"x", {spec}, read}}}, options).outputs.empty());
  EXPECT_EQ(rows, IdentityOrder(96));
  EXPECT_THAT((Shape{last.sent_bytes, last.input_bytes, last.received_bytes, last.output_bytes}),
              ::testing::Each(spec.bytes()));
}

TEST(Client, FillsTheCallersMemoryOnlyIfItFits) {
  const ScriptedServer server(Echo({2, 3}, {0, 1}));
  const Tensor input = Ramp({2, 3});
  Tensor output(input.spec());
  server.client().Run(RequestFor(input), {.into = {{"y", output.mutable_view()}}});
  EXPECT_TRUE(Same(output, input));

  Tensor other({DataType::kInt32, {3, 2}});
  const auto failure = [&](const std::string& name) {
    return FailureOf([&] {
      server.client().Run(RequestFor(input), {.into = {{name, other.mutable_view()}}});
    });
  };
  EXPECT_THAT(failure("y").what(), HasSubstr("is INT32 [2,3], but the memory for it is"));
  EXPECT_THAT(failure("z").what(), HasSubstr("no such output"));
}

TEST(Client, RefusesMalformedReplies) {
  const auto failure = [](const std::vector<Box>& boxes, int extra_bytes, bool summary) {
    v1::RunResponse response = Acceptance(v1::DATA_TYPE_UINT8, {2, 2});
    for (const Box& box : boxes) {
      AddChunk(response, box, std::string(ElementCount(box.shape) + extra_bytes, 'x'));
    }
    if (summary) response.mutable_summary();
    const ScriptedServer server(Reply(response));
    const Error error = FailureOf([&] { server.client().Run({"m"}); });
    EXPECT_THAT(error.code(), ::testing::AnyOf(StatusCode::kOk, StatusCode::kDataLoss));
    return std::string(error.what());
  };
  const Box top{{0, 0}, {1, 2}};
  const Box bottom{{1, 0}, {1, 2}};
  EXPECT_EQ(failure({bottom, top}, 0, true), "it succeeded");
  EXPECT_THAT(failure({top, bottom}, 0, false), HasSubstr("without a summary"));
  EXPECT_THAT(failure({top, bottom}, -1, true), HasSubstr("has 1 bytes"));
  EXPECT_THAT(failure({top, {{2, 0}, {1, 2}}}, 0, true), HasSubstr("does not lie inside"));
  EXPECT_THAT(failure({top}, 0, true), HasSubstr("miss or repeat"));
  EXPECT_THAT(failure({top, top}, 0, true), HasSubstr("miss or repeat"));
  EXPECT_THAT(failure({top, {{0, 0}, {2, 1}}}, 0, true), HasSubstr("miss or repeat"));
}

TEST(Client, StartsOverWhenTheServerGoesAwayMidStream) {
  std::atomic<int> failures = 2;
  const ScriptedServer server([&](auto& context, const v1::RunHeader& header, Stream& stream) {
    if (failures-- <= 0) return Echo({1, 1 << 16}, {0, 1})(context, header, stream);
    v1::RunResponse response = Acceptance(v1::DATA_TYPE_INT32, {8, 1 << 16});
    v1::Upload& upload = *response.mutable_acceptance()->add_uploads();
    for (const int axis : {0, 1}) upload.add_axis_order(axis);
    for (const int size : {1, 1 << 16}) upload.add_box_shape(size);
    AddChunk(response, {{0, 0}, {1, 1}}, "junk");
    stream.Write(response);
    return grpc::Status(grpc::UNAVAILABLE, "draining");
  });
  const Tensor input = Ramp({8, 1 << 16});
  EXPECT_TRUE(Same(server.client().Run(RequestFor(input)).outputs.at("y"), input));
  EXPECT_EQ(server.calls(), 3);

  failures = 2;
  const Client impatient({.server = server.address(), .retries = 1});
  EXPECT_EQ(FailureOf([&] { impatient.Run(RequestFor(input)); }).code(), StatusCode::kUnavailable);
}

TEST(Client, TakesTurnsAmongAddresses) {
  const ScriptedServer first(Echo({1}, {0}));
  const ScriptedServer second(Echo({1}, {0}));
  const Client client({.server = first.address() + ", localhost" + second.address().substr(9)});
  const Tensor input = Ramp({1});
  for (int i = 0; i < 10'000 && std::min(first.calls(), second.calls()) == 0; ++i) {
    client.Run(RequestFor(input));
  }
  const int before = first.calls();
  for (int i = 0; i < 10; ++i) client.Run(RequestFor(input));
  EXPECT_EQ(first.calls() - before, 5);
}

// The server cannot shut down until its handler has seen each cancellation.
TEST(Client, GivesTheGridTheWindowsAndTheProfile) {
  v1::RunResponse response = Acceptance(v1::DATA_TYPE_UINT8, {1});
  v1::GridAxis& axis = *response.mutable_acceptance()->mutable_outputs(0)->add_grid();
  axis.set_input_axis(2);
  axis.set_start(1.5);
  axis.set_step(4);
  AddChunk(response, {{0}, {1}}, "y");
  response.mutable_progress()->set_windows_done(3);
  response.mutable_progress()->set_windows_total(8);
  v1::NodeProfile& node = *response.mutable_summary()->add_profile();
  node.set_name("stem");
  node.set_compute_ns(70);
  node.add_step_start_ns(5);
  node.add_step_duration_ns(30);
  const ScriptedServer server(
      [&](grpc::ServerContext& context, const v1::RunHeader& header, Stream& stream) {
        EXPECT_TRUE(header.profile() && header.report_progress());
        return Reply(response)(context, header, stream);
      });

  std::string heard;
  RunOptions options{.profile = true};
  options.on_grid = [&](size_t output, const std::vector<GridAxis>& grid) {
    heard += StrCat(output, ": ", grid.at(0).input_axis, " ", grid[0].start, " ", grid[0].step);
  };
  // Programs may take a TensorInfo apart like this, so it must keep exactly two members.
  options.on_accept = [&](const std::vector<TensorInfo>& outputs) {
    for (const auto& [name, spec] : outputs) heard += StrCat(", ", name, spec.shape);
  };
  options.on_windows = [&](int64_t done, int64_t total) {
    heard += StrCat(", ", done, "/", total);
  };
  const Result result = server.client().Run({"model"}, options);
  EXPECT_EQ(heard, "0: 2 1.5 4, y[1], 3/8");
  ASSERT_EQ(result.profile.size(), 1);
  EXPECT_EQ(result.profile[0].name, "stem");
  EXPECT_EQ(result.profile[0].time.count(), 70);
  EXPECT_EQ(result.profile[0].steps.at(0).duration.count(), 30);

  axis.set_axis(1);  // The output has only one.
  EXPECT_EQ(FailureOf([&] { server.client().Run({"model"}, options); }).code(),
            StatusCode::kDataLoss);
}

TEST(Client, DeadlinesStopsAndExceptionsCancelTheCall) {
  const ScriptedServer server(Hang);
  const auto code = [&](const RunOptions& options) {
    return FailureOf([&] { server.client().Run({"m"}, options); }).code();
  };
  std::stop_source stop;
  EXPECT_EQ(code({.call = {.stop = stop.get_token()},
                  .on_accept = [&](const auto&) { stop.request_stop(); }}),
            StatusCode::kCancelled);
  EXPECT_EQ(code({.on_accept = [](const auto&) { Fail(StatusCode::kAborted, "mine"); }}),
            StatusCode::kAborted);
  EXPECT_EQ(server.calls(), 2);
  EXPECT_EQ(code({.call = {.stop = stop.get_token()}}), StatusCode::kCancelled);
  EXPECT_EQ(code({.call = {.timeout = std::chrono::milliseconds(50)}}),
            StatusCode::kDeadlineExceeded);
}

TEST(Client, RefusesBadOptions) {
  const auto failure = [](const ClientOptions& options) {
    return std::string(FailureOf([&] { const Client client(options); }).what());
  };
  for (const char* server :
       {"", "localhost", "localhost:", ":1", "http://localhost:1", "a:99999"}) {
    EXPECT_THAT(failure({.server = server}), HasSubstr("HOST:PORT")) << server;
  }
  EXPECT_THAT(failure({.token = "two\nlines"}), HasSubstr("printable"));
  EXPECT_THAT(failure({.tls_cert = "client.pem"}), HasSubstr("its key"));
  EXPECT_THAT(failure({.tls_ca = "absent.pem"}), HasSubstr("cannot read absent.pem"));
}

}  // namespace
}  // namespace cuboid::client
