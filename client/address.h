// The addresses in ClientOptions::server.
#pragma once

#include <string>
#include <vector>

namespace cuboid::client {

struct Address {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;
};

// Throws INVALID_ARGUMENT unless the list holds one or more of HOST:PORT.
std::vector<Address> ParseAddresses(std::string list);

// gRPC takes a list only as numeric addresses of one family, so IPv4 ones are mapped into IPv6.
std::string NumericTarget(const std::vector<Address>& addresses);

bool IsLoopback(const Address& address);

// Whether any of the host's addresses promptly takes a TCP connection.
bool IsListening(const Address& address);

}  // namespace cuboid::client
