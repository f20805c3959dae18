// Reads the files that hold the server's secrets, and checks calls' bearer tokens.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "server/rpc/call.h"

namespace cuboid::server {

// Empty for an empty path. Throws an Error that names the flag if there is nothing to read.
std::string ReadFile(const char* flag, const std::filesystem::path& path);

class Tokens {
 public:
  // Reads one token a line. With an empty path, calls need none.
  explicit Tokens(const std::filesystem::path& path);

  // Throws UNAUTHENTICATED unless the call may go on.
  void Check(const Call& call) const;

 private:
  std::vector<std::string> tokens_;
};

}  // namespace cuboid::server
