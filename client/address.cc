#include "client/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <memory>
#include <sstream>
#include <string_view>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

constexpr std::string_view kUnixScheme = "unix:";
constexpr size_t kLongestSocketPath = sizeof(sockaddr_un::sun_path) - 1;

struct Resolved {
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list;
  int error = 0;
};

Resolved Resolve(const Address& address, int family, int flags) {
  const std::string& host = address.host;
  const std::string name = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints{.ai_flags = flags, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(name.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  return {{found, freeaddrinfo}, error};
}

// gRPC takes a list only as numeric addresses of one family, so IPv4 ones are mapped into IPv6.
std::string NumericTarget(const std::vector<Address>& addresses) {
  std::string target;
  for (const Address& address : addresses) {
    const auto [found, error] = Resolve(address, AF_INET6, AI_V4MAPPED | AI_ALL);
    if (error != 0) {
      Fail(StatusCode::kUnavailable, "cannot find the host '", address.host,
           "': ", gai_strerror(error));
    }
    for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
      std::array<char, INET6_ADDRSTRLEN> text{};
      inet_ntop(AF_INET6, &reinterpret_cast<const sockaddr_in6*>(entry->ai_addr)->sin6_addr,
                text.data(), text.size());
      target += StrCat(target.empty() ? "ipv6:[" : ",[", text.data(), "]:", address.port);
    }
  }
  return target;
}

bool Connects(const sockaddr* address, socklen_t size) {
  constexpr timeval kPatience = {.tv_usec = 250'000};
  const int probe = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof(kPatience));
  const bool connected = connect(probe, address, size) == 0;
  close(probe);
  return connected;
}

}  // namespace

std::vector<Address> ParseAddresses(std::string list) {
  if (list.starts_with(kUnixScheme)) {
    std::string path = list.substr(kUnixScheme.size());
    if (path.starts_with("///")) path.erase(0, 2);  // gRPC's other spelling, unix:///PATH.
    Require(!path.empty() && path.size() <= kLongestSocketPath, "the path in '", list,
            "' must have 1 to ", kLongestSocketPath, " bytes");
    return {{.socket_path = path}};
  }
  std::replace(list.begin(), list.end(), ',', ' ');
  std::istringstream words(list);
  std::vector<Address> addresses;
  for (std::string word; words >> word;) {
    const size_t colon = word.rfind(':');
    Address address{word.substr(0, colon)};
    const char* end = word.data() + word.size();
    Require(colon != std::string::npos && colon > 0 && word.find('/') == std::string::npos &&
                std::from_chars(word.data() + colon + 1, end, address.port).ptr == end &&
                address.port > 0 && address.port < 65536,
            "the server address '", word, "' is not HOST:PORT, such as 127.0.0.1:8001");
    addresses.push_back(std::move(address));
  }
  Require(!addresses.empty(), "the server address is empty; give HOST:PORT");
  return addresses;
}

std::string GrpcTarget(const std::vector<Address>& addresses) {
  if (addresses.size() > 1) return NumericTarget(addresses);
  const Address& address = addresses[0];
  if (address.socket_path.empty()) return StrCat("dns:///", address.host, ":", address.port);
  // The target is a URI, in which a path's spaces, question marks and the like need escapes.
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string target = "unix:";
  for (const unsigned char c : address.socket_path)
    target += {'%', kDigits[c / 16], kDigits[c % 16]};
  return target;
}

bool IsLoopback(const Address& address) {
  std::string name = "." + address.host + (address.host.ends_with('.') ? "" : ".");
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (!address.socket_path.empty() || name.ends_with(".localhost.")) return true;
  const auto [found, error] = Resolve(address, AF_INET6, AI_NUMERICHOST | AI_V4MAPPED);
  if (error != 0) return false;
  // A connection to the unspecified address, :: or 0.0.0.0, reaches this machine too.
  const in6_addr& ip = reinterpret_cast<const sockaddr_in6*>(found->ai_addr)->sin6_addr;
  if (IN6_IS_ADDR_V4MAPPED(&ip)) return ip.s6_addr[12] == IN_LOOPBACKNET || ip.s6_addr32[3] == 0;
  return IN6_IS_ADDR_LOOPBACK(&ip) || IN6_IS_ADDR_UNSPECIFIED(&ip);
}

bool IsListening(const Address& address) {
  if (!address.socket_path.empty()) {
    sockaddr_un local{.sun_family = AF_UNIX};
    address.socket_path.copy(local.sun_path, kLongestSocketPath);
    return Connects(reinterpret_cast<const sockaddr*>(&local), sizeof(local));
  }
  const Resolved resolved = Resolve(address, AF_UNSPEC, 0);
  for (const addrinfo* entry = resolved.list.get(); entry != nullptr; entry = entry->ai_next) {
    if (Connects(entry->ai_addr, entry->ai_addrlen)) return true;
  }
  return false;
}

}  // namespace cuboid::client
