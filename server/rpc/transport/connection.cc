#include "server/rpc/transport/connection.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

namespace cuboid::server {

std::optional<int64_t> Connection::BytesRead() const {
  tcp_info info = {};
  socklen_t size = sizeof info;
  int unread = 0;
  // Sandboxes that emulate the network leave the count at zero.
  if (socket < 0 || getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
      info.tcpi_bytes_received == 0 || ioctl(socket, FIONREAD, &unread) != 0) {
    return std::nullopt;
  }
  return static_cast<int64_t>(info.tcpi_bytes_received) - unread;
}

void Connection::HoldWrites() {
  const int on = 1;
  if (socket >= 0 && write_holders++ == 0)
    setsockopt(socket, IPPROTO_TCP, TCP_CORK, &on, sizeof on);
}

void Connection::ReleaseWrites() {
  const int off = 0;
  if (socket >= 0 && --write_holders == 0)
    setsockopt(socket, IPPROTO_TCP, TCP_CORK, &off, sizeof off);
}

}  // namespace cuboid::server
