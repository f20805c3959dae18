#include "server/rpc/transport/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <memory>
#include <set>
#include <system_error>

#include "kernels/base/status.h"

namespace cuboid::server {
namespace {

constexpr int kStream = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

std::string Reason(int error) { return std::generic_category().message(error); }

// Returns the socket, or a negated error number.
int Listen(const sockaddr* address, socklen_t size) {
  const int fd = socket(address->sa_family, kStream, 0);
  if (fd < 0) return -errno;
  const int on = 1;
  const int off = 0;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (address->sa_family == AF_INET6) setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  // The file takes this mode as it is made, so there is no moment at which others could connect.
  if (address->sa_family == AF_UNIX) fchmod(fd, S_IRUSR | S_IWUSR);
  if (bind(fd, address, size) == 0 && listen(fd, SOMAXCONN) == 0) return fd;
  const int error = errno;
  close(fd);
  return -error;
}

// Whether the file is the socket of a server that was killed.
bool IsStale(const sockaddr_un& address) {
  std::error_code ignored;
  if (!std::filesystem::is_socket(address.sun_path, ignored)) return false;
  const int fd = socket(AF_UNIX, kStream, 0);
  const bool refused =
      connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
      errno == ECONNREFUSED;
  close(fd);
  return refused;
}

in_port_t& PortOf(sockaddr* address) {
  return address->sa_family == AF_INET ? reinterpret_cast<sockaddr_in*>(address)->sin_port
                                       : reinterpret_cast<sockaddr_in6*>(address)->sin6_port;
}

}  // namespace

Listener::Listener(const std::string& address, const char* flag) {
  const size_t colon = address.rfind(':');
  const std::string failure =
      address.starts_with("unix:")
          ? ListenOnPath(address.substr(address.starts_with("unix://") ? 7 : 5))
          : ListenOnHost(address.substr(0, colon), std::stoi(address.substr(colon + 1)));
  if (failure.empty()) return;
  Close();
  Fail(StatusCode::kUnavailable, "cannot listen on ", address, ": ", failure, " (change ", flag,
       ")");
}

std::string Listener::ListenOnPath(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) {
    return StrCat("a socket's path must have 1 to ", sizeof address.sun_path - 1, " bytes");
  }
  path.copy(address.sun_path, path.size());
  if (IsStale(address)) unlink(path.c_str());
  const int fd = Listen(reinterpret_cast<const sockaddr*>(&address), sizeof address);
  if (fd < 0) return Reason(-fd);
  sockets_.push_back(fd);
  path_ = path;
  return "";
}

std::string Listener::ListenOnHost(std::string host, int port) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  // Either wildcard stands for both families, as it does in gRPC, where the machine has both.
  if (host == "0.0.0.0" && ListenOnHost("::", port).empty()) return "";
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first)) {
    return gai_strerror(error);
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::set<std::string> seen;
  int error = 0;
  for (addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (!seen.emplace(reinterpret_cast<const char*>(entry->ai_addr), entry->ai_addrlen).second) {
      continue;
    }
    PortOf(entry->ai_addr) = htons(port);
    const int fd = Listen(entry->ai_addr, entry->ai_addrlen);
    if (fd < 0) {
      error = -fd;
      if (error == EADDRINUSE) return Reason(error);
      continue;
    }
    sockets_.push_back(fd);
    getsockname(fd, entry->ai_addr, &entry->ai_addrlen);
    port_ = port = ntohs(PortOf(entry->ai_addr));
  }
  if (host == "::" && error == EAFNOSUPPORT) return ListenOnHost("0", port);
  return sockets_.empty() ? Reason(error) : "";
}

void Listener::Close() {
  for (const int fd : sockets_) close(fd);
  if (!path_.empty()) unlink(path_.c_str());
}

}  // namespace cuboid::server
