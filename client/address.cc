#include "client/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <sstream>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

struct Resolved {
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list;
  int error = 0;
};

Resolved Resolve(const Address& address, int family, int flags) {
  const auto& [host, port] = address;
  const std::string name = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints{.ai_flags = flags, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(name.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {{found, freeaddrinfo}, error};
}

}  // namespace

std::vector<Address> ParseAddresses(std::string list) {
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

bool IsLoopback(const Address& address) {
  return address.host == "localhost" || address.host == "[::1]" || address.host.starts_with("127.");
}

bool IsListening(const Address& address) {
  constexpr timeval kPatience = {.tv_usec = 250'000};
  const Resolved resolved = Resolve(address, AF_UNSPEC, 0);
  for (const addrinfo* entry = resolved.list.get(); entry != nullptr; entry = entry->ai_next) {
    const int probe = socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0) continue;
    setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof(kPatience));
    const bool connected = connect(probe, entry->ai_addr, entry->ai_addrlen) == 0;
    close(probe);
    if (connected) return true;
  }
  return false;
}

}  // namespace cuboid::client
