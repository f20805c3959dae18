#include "server/rpc/grpc_call.h"

#include <grpc/grpc.h>

#include <chrono>
#include <utility>
#include <vector>

#include "server/rpc/codec/text.h"

namespace cuboid::server {
namespace {

// A message may take its stall timeout, and a second more for each of these.
constexpr int64_t kSlowestBytesPerSecond = int64_t{2} << 20;

Rope ToRope(grpc::ByteBuffer& buffer) {
  const auto slices = std::make_shared<std::vector<grpc::Slice>>();
  if (!buffer.Dump(slices.get()).ok()) Fail(StatusCode::kInternal, "cannot read the message");
  buffer.Clear();
  std::vector<Bytes> pieces;
  pieces.reserve(slices->size());
  for (const grpc::Slice& slice : *slices) {
    pieces.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
  }
  return {std::move(pieces), slices};
}

grpc::ByteBuffer ToByteBuffer(const Outgoing& message) {
  using Owner = std::shared_ptr<const void>;
  std::vector<grpc::Slice> slices;
  for (const Outgoing::Part& part : message.parts()) {
    slices.emplace_back(part.encoded);
    if (part.data.empty()) continue;
    slices.emplace_back(
        const_cast<std::byte*>(part.data.data()), part.data.size(),
        [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(message.memory()));
  }
  return {slices.data(), slices.size()};
}

grpc::Status ToStatus(const Error& status) {
  if (status.code() == StatusCode::kOk) return grpc::Status::OK;
  return {static_cast<grpc::StatusCode>(status.code()), Presentable(status.what())};
}

}  // namespace

GrpcCall::GrpcCall(size_t method) : method_(method) { context_.AsyncNotifyWhenDone(&done_); }

template <typename Action>
void GrpcCall::Tell(const Action& action) {
  if (!handler_) return;
  try {
    action(*handler_);
  } catch (const std::exception& exception) {
    const Error error = AsError(exception);
    // The handler counts the request before the client can hear of it.
    const std::shared_ptr<Handler> handler = std::move(handler_);
    handler->OnClosed(error);
    Finish(error);
  }
}

void GrpcCall::Start(const Method& method) {
  handler_ = method.make_handler(shared_from_this());
  Tell([](Handler& handler) { handler.OnStart(); });
}

void GrpcCall::OnRead(bool ok, const Screen& screen) {
  {
    const std::scoped_lock lock(mutex_);
    reading_since_.reset();
  }
  if (ok) {
    Tell([&](Handler& handler) { handler.OnMessage(screen(ToRope(incoming_))); });
  } else {
    // A cancellation fails the read as a half-close does. If it is one, its own event is on the
    // way, and the next tick sees a handler that has been closed for the right reason.
    half_closed_ = true;
  }
}

void GrpcCall::OnWritten(bool ok) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const void> memory = std::move(writing_memory_);
  writing_since_.reset();
  if (!ok) return;
  const bool all_written = queue_.empty() && !status_;
  SendNext(std::move(lock));
  if (all_written) Tell([](Handler& handler) { handler.OnWritten(); });
}

void GrpcCall::OnDone() {
  std::deque<Outgoing> dropped;
  {
    const std::scoped_lock lock(mutex_);
    is_done_ = true;
    dropped.swap(queue_);
  }
  // A client's timer can fire a little before the server's copy of its deadline.
  const bool late =
      context_.deadline() <= std::chrono::system_clock::now() + std::chrono::milliseconds(20);
  static const Error kLate(StatusCode::kDeadlineExceeded, "the request's deadline passed");
  static const Error kGone(StatusCode::kCancelled, "the client cancelled the request or left");
  Close(late ? kLate : kGone);
}

void GrpcCall::Tick(Clock::duration stall_timeout) {
  if (std::exchange(half_closed_, false)) Tell([](Handler& handler) { handler.OnHalfClose(); });
  Tell([](Handler& handler) { handler.OnTick(); });
  std::unique_lock lock(mutex_);
  const auto allowed =
      stall_timeout + std::chrono::seconds(writing_bytes_ / kSlowestBytesPerSecond);
  if (is_done_ || !writing_since_ || Clock::now() - *writing_since_ <= allowed) return;
  lock.unlock();
  Abort({StatusCode::kDeadlineExceeded,
         StrCat("the client stalled: it did not read its results for ",
                std::chrono::duration<double>(allowed).count(),
                " s (--stall-timeout); a client must read while it uploads")});
}

void GrpcCall::Abort(const Error& reason) {
  Close(reason);
  std::unique_lock lock(mutex_);
  const bool stuck = writing_since_.has_value();
  lock.unlock();
  if (!stuck) {
    Finish(reason);
    return;
  }
  // Finish would queue behind the message, and TryCancel would not tell the client why.
  grpc_call_cancel_with_status(context_.c_call(), static_cast<grpc_status_code>(reason.code()),
                               reason.what(), nullptr);
}

void GrpcCall::Close(const Error& reason) {
  if (const std::shared_ptr<Handler> handler = std::move(handler_)) handler->OnClosed(reason);
}

bool GrpcCall::settled() const {
  const std::scoped_lock lock(mutex_);
  return is_done_ && !reading_since_ && !writing_since_;
}

std::optional<Clock::time_point> GrpcCall::reading_since() const {
  const std::scoped_lock lock(mutex_);
  return reading_since_;
}

void GrpcCall::Read() {
  {
    const std::scoped_lock lock(mutex_);
    if (is_done_ || status_) return;
    reading_since_ = Clock::now();
  }
  stream_.Read(&incoming_, &read_);
}

void GrpcCall::Write(Outgoing message) { Send(std::move(message), std::nullopt); }
void GrpcCall::WriteAndFinish(Outgoing message) { Send(std::move(message), grpc::Status::OK); }
void GrpcCall::Finish(const Error& status) { Send(std::nullopt, ToStatus(status)); }

std::string GrpcCall::Header(const char* name) const {
  const auto found = context_.client_metadata().find(name);
  if (found == context_.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

Clock::time_point GrpcCall::deadline() const {
  const auto left = context_.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::years(1) ? Clock::time_point::max() : Clock::now() + left;
}

void GrpcCall::Send(std::optional<Outgoing> message, std::optional<grpc::Status> status) {
  std::unique_lock lock(mutex_);
  if (is_done_ || status_) return;
  if (message) queue_.push_back(std::move(*message));
  if (status && !status->ok()) queue_.clear();
  status_ = std::move(status);
  SendNext(std::move(lock));
}

// gRPC takes one write at a time, and may do it on this thread: so it starts outside the lock.
void GrpcCall::SendNext(std::unique_lock<std::mutex> lock) {
  if (is_done_ || writing_since_ || sent_status_ || (queue_.empty() && !status_)) return;
  writing_since_ = Clock::now();
  std::optional<Outgoing> message;
  if (!queue_.empty()) {
    message = std::move(queue_.front());
    queue_.pop_front();
    writing_bytes_ = message->size();
    writing_memory_ = message->memory();
  }
  const std::optional<grpc::Status> status = queue_.empty() ? status_ : std::nullopt;
  sent_status_ = status.has_value();
  lock.unlock();
  if (message && status) {
    stream_.WriteAndFinish(ToByteBuffer(*message), {}, *status, &written_);
  } else if (message) {
    stream_.Write(ToByteBuffer(*message), &written_);
  } else if (status) {
    stream_.Finish(*status, &written_);
  }
}

}  // namespace cuboid::server
