// A Call on gRPC's completion-queue API.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "server/rpc/call.h"

namespace cuboid::server {

// Besides those of Call, its methods belong to the thread that serves its completion queue.
class GrpcCall final : public Call, public std::enable_shared_from_this<GrpcCall> {
 public:
  using Stream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;
  // Checks a message that has arrived, and may replace it. It can throw.
  using Screen = std::function<Rope(const Rope&)>;

  // What comes out of the completion queue.
  struct Event {
    enum Kind { kStarted, kRead, kWritten, kDone };
    GrpcCall* call;
    Kind kind;
  };

  explicit GrpcCall(size_t method);

  // For asking gRPC for a call of the method with this index.
  size_t method() const { return method_; }
  grpc::ServerContext* context() { return &context_; }
  Stream* stream() { return &stream_; }
  void* started_tag() { return &started_; }

  void Start(const Method& method);
  void OnRead(bool ok, const Screen& screen);
  void OnWritten(bool ok);
  void OnDone();
  // Lets the handler check its timeouts, and ends the call if its client has stopped reading.
  void Tick(Clock::duration stall_timeout);
  // Ends the call now, even if a message is stuck on its way out.
  void Abort(const Error& reason);

  // Whether gRPC has no more events for it.
  bool settled() const;
  // When the read that is under way began.
  std::optional<Clock::time_point> reading_since() const;
  bool expects_large_message() const { return handler_ && handler_->expects_large_message(); }

  void Read() override;
  void Write(Outgoing message) override;
  void WriteAndFinish(Outgoing message) override;
  void Finish(const Error& status) override;
  std::string Header(const char* name) const override;
  Clock::time_point deadline() const override;

 private:
  template <typename Action>
  void Tell(const Action& action);
  void Close(const Error& reason);
  void Send(std::optional<Outgoing> message, std::optional<grpc::Status> status);
  void SendNext(std::unique_lock<std::mutex> lock);

  const size_t method_;
  grpc::ServerContext context_;
  Stream stream_{&context_};
  Event started_ = {this, Event::kStarted};
  Event read_ = {this, Event::kRead};
  Event written_ = {this, Event::kWritten};
  Event done_ = {this, Event::kDone};
  grpc::ByteBuffer incoming_;
  std::shared_ptr<Handler> handler_;  // Null once it has been told that the call is closed.
  bool half_closed_ = false;

  mutable std::mutex mutex_;
  std::deque<Outgoing> queue_;
  std::optional<grpc::Status> status_;  // To send after the queue.
  std::optional<Clock::time_point> reading_since_;
  std::optional<Clock::time_point> writing_since_;
  int64_t writing_bytes_ = 0;
  std::shared_ptr<const void> writing_memory_;
  bool sent_status_ = false;
  bool is_done_ = false;
};

}  // namespace cuboid::server
