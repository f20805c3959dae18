// The addresses in ClientOptions::server.
#pragma once

#include <string>
#include <vector>

namespace cuboid::client {

struct Address {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;
  std::string socket_path;  // In place of those two, for a Unix socket.
};

// Throws INVALID_ARGUMENT unless the list holds one or more of HOST:PORT, or one unix:PATH.
std::vector<Address> ParseAddresses(std::string list);

// The name by which gRPC knows the addresses.
std::string GrpcTarget(const std::vector<Address>& addresses);

// Whether the address can only be this machine's, so that no proxy could reach it.
bool IsLoopback(const Address& address);

// Whether the socket, or any of the host's addresses, promptly takes a connection.
bool IsListening(const Address& address);

}  // namespace cuboid::client
