#include "server/rpc/transport/acceptor.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <tuple>
#include <utility>
#include <vector>

#include "server/rpc/log.h"

namespace cuboid::server {
namespace {

using namespace std::chrono_literals;

// gRPC's state for a connection and what is left of its last read buffer. TLS doubles it.
constexpr int64_t kConnectionBytes = int64_t{64} << 10;
// The transport's share of the memory covers so many of those.
constexpr int64_t kFreeShares = 32;
// For models' files, metrics and gRPC itself.
constexpr int64_t kSpareDescriptors = 96;
// A connection is idle after so long without a call. A new one has that long to make its first.
constexpr auto kIdleAfterCall = 1s;
constexpr auto kIdleAfterAccept = 250ms;
constexpr int kFullPollMilliseconds = 10;
constexpr int kSweepMilliseconds = 1000;
constexpr int kUnacknowledgedMilliseconds = 30'000;

int64_t DescriptorsForConnections() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  // The usual soft limit of 1024 is only for programs that use select().
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto all = static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, 1 << 30));
  return std::max(all - kSpareDescriptors, all / 2);
}

ino_t InodeOf(int socket) {
  struct stat status = {};
  return fstat(socket, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

bool HasUnreadBytes(int socket) {
  int unread = 0;
  return ioctl(socket, FIONREAD, &unread) == 0 && unread > 0;
}

// "HOST:PORT" without brackets, or empty for a peer that gRPC would name in some other way.
std::string NameOf(const sockaddr_storage& peer, socklen_t size) {
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {};
  if (peer.ss_family == AF_UNIX ||
      getnameinfo(reinterpret_cast<const sockaddr*>(&peer), size, host.data(), host.size(),
                  port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return "";
  }
  std::string name = std::string(host.data()) + ":" + port.data();
  if (name.find('%') != std::string::npos) return "";
  return name.starts_with("::ffff:") && name.find('.') != std::string::npos ? name.substr(7) : name;
}

// The same, from "ipv4:127.0.0.1:5000" or "ipv6:%5B::1%5D:5000".
std::string NameOf(const std::string& peer) {
  std::string name = peer.substr(peer.find(':') + 1);
  for (const std::string_view bracket : {"%5B", "%5D", "[", "]"}) {
    if (const size_t at = name.find(bracket); at != std::string::npos)
      name.erase(at, bracket.size());
  }
  return name;
}

}  // namespace

Acceptor::Acceptor(bool tls, Engine& engine)
    : engine_(engine),
      share_bytes_(tls ? 2 * kConnectionBytes : kConnectionBytes),
      max_shares_(engine.memory().limit / 4 / share_bytes_),
      max_connections_(DescriptorsForConnections()),
      stop_event_(eventfd(0, EFD_CLOEXEC)) {}

Acceptor::~Acceptor() {
  Stop();
  close(stop_event_);
}

int Acceptor::Listen(Port port) {
  auto listener = std::make_unique<Listener>(port.address, port.flag);
  return ports_.emplace_back(std::move(port), std::move(listener)).second->port();
}

void Acceptor::Start() {
  thread_ = std::thread([this] { Run(); });
}

void Acceptor::Stop() {
  eventfd_write(stop_event_, 1);
  if (thread_.joinable()) thread_.join();
  ports_.clear();
}

std::shared_ptr<Connection> Acceptor::Find(const std::string& peer) const {
  const std::string name = NameOf(peer);
  const std::scoped_lock lock(mutex_);
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? unknown_ : found->second;
}

void Acceptor::Run() {
  pthread_setname_np(pthread_self(), "cuboid-accept");
  std::vector<pollfd> watched = {{.fd = stop_event_, .events = POLLIN}};
  std::map<int, const Port*> port_of;
  for (const auto& [port, listener] : ports_) {
    for (const int socket : listener->sockets()) {
      watched.push_back({.fd = socket, .events = POLLIN});
      port_of[socket] = &port;
    }
  }
  Clock::time_point next_sweep;
  Clock::time_point next_warning;
  while (true) {
    const bool holds_memory = shares_ > kFreeShares;
    poll(watched.data(), watched.size(), holds_memory ? kSweepMilliseconds : -1);
    if (watched[0].revents != 0) return;
    // The ports take turns to be first, so that a crowd at one cannot have all the room.
    std::rotate(watched.begin() + 1, watched.begin() + 2, watched.end());
    const bool full = std::any_of(watched.begin() + 1, watched.end(), [&](const pollfd& socket) {
      return socket.revents != 0 && !Accept(socket.fd, *port_of[socket.fd]);
    });
    if (!full && Clock::now() < next_sweep) continue;
    next_sweep = Clock::now() + std::chrono::milliseconds(kSweepMilliseconds);
    const size_t before = open_.size();
    ForgetClosed();
    if (!full || open_.size() < before) continue;
    if (Clock::now() >= next_warning) {
      next_warning = Clock::now() + 1min;
      Log(LogLevel::kWarning,
          "no room for more connections, so idle ones are closed; raise --memory-limit or ulimit "
          "-n",
          {{"connections", std::ssize(open_)}});
    }
    CloseIdle();
    poll(watched.data(), 1, kFullPollMilliseconds);
  }
}

bool Acceptor::Accept(int listening_socket, const Port& port) {
  const int64_t shares = shares_ + port.shares;
  if (std::ssize(open_) >= max_connections_ || shares > max_shares_ || !SetMemoryAside(shares)) {
    return false;
  }
  sockaddr_storage peer = {};
  socklen_t size = sizeof peer;
  const int socket = accept4(listening_socket, reinterpret_cast<sockaddr*>(&peer), &size,
                             SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket < 0) return errno == EAGAIN || errno == ECONNABORTED;
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &kUnacknowledgedMilliseconds, sizeof(int));

  if (const auto closed = open_.find(socket); closed != open_.end()) Forget(closed);
  Entry& entry = open_[socket] = {InodeOf(socket), port.shares,
                                  port.is_found_by_peer ? NameOf(peer, size) : ""};
  shares_ += port.shares;
  if (!port.is_found_by_peer || !entry.name.empty()) {
    entry.connection = std::make_shared<Connection>();
    entry.connection->socket = socket;
  }
  if (!entry.name.empty()) {
    const std::scoped_lock lock(mutex_);
    by_name_[entry.name] = entry.connection;
  }
  port.take(listening_socket, socket, entry.connection);
  return true;
}

bool Acceptor::SetMemoryAside(int64_t shares) {
  return engine_.scheduler().TrySetAside(std::max<int64_t>(shares - kFreeShares, 0) * share_bytes_);
}

Acceptor::Entries::iterator Acceptor::Forget(Entries::iterator entry) {
  const std::scoped_lock lock(mutex_);
  const auto named = by_name_.find(entry->second.name);
  if (named != by_name_.end() && named->second == entry->second.connection) by_name_.erase(named);
  shares_ -= entry->second.shares;
  return open_.erase(entry);
}

// Sockets are closed without a word to the acceptor.
void Acceptor::ForgetClosed() {
  for (auto entry = open_.begin(); entry != open_.end();) {
    entry = InodeOf(entry->first) == entry->second.inode ? std::next(entry) : Forget(entry);
  }
  SetMemoryAside(shares_);
}

// Those that never made a call go first, and then the longest idle. A gRPC client connects again
// when it next has a call.
void Acceptor::CloseIdle() {
  const Clock::time_point now = Clock::now();
  std::vector<std::tuple<bool, Clock::time_point, int>> idle;
  bool some_are_unused = false;
  for (const auto& [socket, entry] : open_) {
    if (!entry.connection || entry.connection->open_calls > 0) continue;
    const bool used = entry.connection->has_had_call;
    const Clock::time_point since = entry.connection->idle_since;
    some_are_unused |= !used;
    if (now - since > (used ? kIdleAfterCall : kIdleAfterAccept)) {
      idle.emplace_back(used, since, socket);
    }
  }
  std::sort(idle.begin(), idle.end());
  idle.resize(std::min(idle.size(), open_.size() / 16 + 1));
  for (const auto& [used, since, socket] : idle) {
    if (used && some_are_unused) break;
    if (InodeOf(socket) != open_.at(socket).inode) continue;
    // If its first call has come and is still unread, it is the server that is slow.
    if (used || !HasUnreadBytes(socket)) shutdown(socket, SHUT_RDWR);
  }
}

}  // namespace cuboid::server
