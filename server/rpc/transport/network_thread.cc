#include "server/rpc/transport/network_thread.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

namespace cuboid::server {
namespace {

constexpr std::chrono::milliseconds kTick(100);
constexpr std::chrono::milliseconds kBusyTick(4);

gpr_timespec ToTimespec(Clock::time_point time) {
  if (time == Clock::time_point::max()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  const std::chrono::nanoseconds left = time - Clock::now();
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(left.count(), GPR_TIMESPAN));
}

}  // namespace

// Calls may still have events to come, and gRPC aborts the process if one of those starts an
// operation on a queue that has shut down.
NetworkThread::~NetworkThread() {
  if (thread_.joinable()) drained_.wait();
  queue_->Shutdown();
  if (thread_.joinable()) thread_.join();
}

void NetworkThread::Start() {
  for (size_t route = 0; route < routes_.size(); ++route) Listen(route);
  thread_ = std::thread([this] { Serve(); });
}

void NetworkThread::Serve() {
  pthread_setname_np(pthread_self(), "cuboid-network");
  Clock::time_point next_tick = Clock::time_point::max();
  while (true) {
    void* tag = nullptr;
    bool ok = false;
    const auto outcome = queue_->AsyncNext(&tag, &ok, ToTimespec(next_tick));
    if (outcome == grpc::CompletionQueue::SHUTDOWN) return;
    const Clock::time_point now = Clock::now();
    if (outcome == grpc::CompletionQueue::GOT_EVENT) {
      Dispatch(*static_cast<GrpcCall::Event*>(tag), ok);
      if (listening_.empty() && calls_.empty()) drained_.count_down();
      next_tick = std::min(next_tick, now + kBusyTick);
    }
    reception_.guard.LookIfDue(now);
    if (now < next_tick) continue;
    next_tick = calls_.empty() ? Clock::time_point::max() : now + Tick();
  }
}

void NetworkThread::Listen(size_t route) {
  auto call = std::make_shared<GrpcCall>(route, *queue_, reception_);
  routes_[route].service->RequestAsyncBidiStreaming(routes_[route].index, call->context(),
                                                    call->stream(), queue_.get(), queue_.get(),
                                                    call->started_tag());
  listening_.emplace(call.get(), call);
}

void NetworkThread::Dispatch(GrpcCall::Event event, bool ok) {
  GrpcCall& call = *event.call;
  if (event.kind == GrpcCall::Event::kStarted) {
    auto entry = listening_.extract(&call);
    if (!ok) return;
    calls_.insert(std::move(entry));
    call.Start(*routes_[call.method()].method);
    Listen(call.method());
  } else {
    call.OnEvent(event.kind, ok);
  }
  if (call.settled()) calls_.erase(&call);
}

Clock::duration NetworkThread::Tick() {
  const Clock::duration patience =
      reception_.Patience(reception_.engine.scheduler().load().waiting_for_memory);
  bool soon = false;
  for (const auto& [call, owner] : calls_) {
    if (aborting_) call->Abort({StatusCode::kUnavailable, "the server has shut down"});
    soon |= call->Tick(patience);
  }
  return soon ? kBusyTick : kTick;
}

}  // namespace cuboid::server
