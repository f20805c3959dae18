// A thread that moves messages: it serves one of gRPC's completion queues, and the calls on it.
#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <latch>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "server/rpc/transport/grpc_call.h"
#include "server/rpc/transport/raw_service.h"

namespace cuboid::server {

struct Route {
  RawService* service;
  int index;
  const Method* method;
};

class NetworkThread {
 public:
  NetworkThread(std::unique_ptr<grpc::ServerCompletionQueue> queue,
                const std::vector<Route>& routes, Reception& reception)
      : queue_(std::move(queue)), routes_(routes), reception_(reception) {}
  // The server must have shut down.
  ~NetworkThread();

  void Start();
  // From now on, it ends every call with UNAVAILABLE. Thread-safe.
  void AbortCalls() { aborting_ = true; }

 private:
  void Serve();
  void Listen(size_t route);
  void Dispatch(GrpcCall::Event event, bool ok);
  // Returns the time until the next tick.
  Clock::duration Tick();

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const std::vector<Route>& routes_;
  Reception& reception_;
  std::map<GrpcCall*, std::shared_ptr<GrpcCall>> listening_;
  std::map<GrpcCall*, std::shared_ptr<GrpcCall>> calls_;
  std::atomic<bool> aborting_ = false;
  std::latch drained_{1};
  std::thread thread_;
};

}  // namespace cuboid::server
