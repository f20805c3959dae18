// Accepts connections for gRPC, as many as the memory and the file descriptors allow. gRPC's own
// listener counts neither, and never accepts again once descriptors have run out.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "server/rpc/transport/connection.h"
#include "server/rpc/transport/listener.h"
#include "server/schedule/engine.h"

namespace cuboid::server {

// When no more fit, idle connections are closed to make room, and new ones wait meanwhile.
class Acceptor {
 public:
  // Takes over a connected socket.
  using Taker = std::function<void(int listening_socket, int socket)>;

  // Throws UNAVAILABLE if it cannot listen.
  Acceptor(const std::string& address, bool tls, Engine& engine);
  ~Acceptor();

  int port() const { return port_; }
  void Start(Taker take);
  // Stops listening.
  void Stop();

  // The connection that gRPC calls `peer`. Thread-safe, and never null.
  std::shared_ptr<Connection> Find(const std::string& peer) const;

 private:
  struct Entry {
    // Tells the socket from a later one with the same number.
    ino_t inode;
    std::string name;
    std::shared_ptr<Connection> connection;  // Null if its calls cannot be recognised.
  };
  using Entries = std::map<int, Entry>;

  void Run(const Taker& take);
  // Returns false if there was no room.
  bool Accept(int listening_socket, const Taker& take);
  bool SetMemoryAside(int64_t connections);
  Entries::iterator Forget(Entries::iterator entry);
  void ForgetClosed();
  void CloseIdle();

  Engine& engine_;
  const int64_t bytes_each_;
  const int64_t max_connections_;
  std::unique_ptr<Listener> listener_;
  const int port_;
  const int stop_event_;
  Entries open_;  // By socket. It belongs to the thread.
  const std::shared_ptr<Connection> unknown_ = std::make_shared<Connection>();
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Connection>> by_name_;
  std::thread thread_;
};

}  // namespace cuboid::server
