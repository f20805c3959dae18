// The sockets on which the server waits for connections.
#pragma once

#include <string>
#include <vector>

namespace cuboid::server {

class Listener {
 public:
  // Listens on unix:PATH, which only this user may open, or on every address of HOST:PORT.
  // Throws UNAVAILABLE, naming the flag, if it cannot.
  Listener(const std::string& address, const char* flag);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() { Close(); }

  // They do not block.
  const std::vector<int>& sockets() const { return sockets_; }
  // Zero for a Unix socket.
  int port() const { return port_; }

 private:
  // These two return why they failed, or an empty string.
  std::string ListenOnPath(const std::string& path);
  std::string ListenOnHost(std::string host, int port);
  void Close();

  std::vector<int> sockets_;
  int port_ = 0;
  std::string path_;
};

}  // namespace cuboid::server
