#include "server/rpc/credentials.h"

#include <openssl/crypto.h>
#include <strings.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string_view>

namespace cuboid::server {

std::string ReadFile(const char* flag, const std::filesystem::path& path) {
  if (path.empty()) return "";
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  Require(!text.str().empty(), flag, " ", path, " is empty or cannot be read");
  return text.str();
}

Tokens::Tokens(const std::filesystem::path& path) {
  const std::string content = ReadFile("--token-file", path);
  std::istringstream text(content.substr(content.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  for (std::string line; getline(text >> std::ws, line);) {
    if (line.starts_with('#')) continue;
    line.erase(line.find_last_not_of(" \t\r") + 1);
    // No client could send any other.
    Require(std::all_of(line.begin(), line.end(), [](char c) { return c >= ' ' && c <= '~'; }),
            "--token-file ", path, " holds a token that is not printable ASCII");
    tokens_.push_back(line);
  }
  Require(path.empty() || !tokens_.empty(), "--token-file ", path, " holds no token");
}

void Tokens::Check(const Call& call) const {
  if (tokens_.empty()) return;
  constexpr std::string_view kScheme = "Bearer ";
  const std::string header = call.Header("authorization");
  if (strncasecmp(header.c_str(), kScheme.data(), kScheme.size()) != 0) {
    Fail(StatusCode::kUnauthenticated,
         "this server needs a token, in the header 'authorization: Bearer TOKEN'");
  }
  const std::string given = header.substr(kScheme.size());
  for (const std::string& token : tokens_) {
    if (given.size() == token.size() &&
        CRYPTO_memcmp(given.data(), token.data(), token.size()) == 0) {
      return;
    }
  }
  Fail(StatusCode::kUnauthenticated, "the server does not accept this token");
}

}  // namespace cuboid::server
