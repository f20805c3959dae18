// What comes before the body of an HTTP request or reply, and what its fields mean.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/status.h"

namespace cuboid::server {

// The length of the JSON in a body that goes on with binary tensors, before any compression.
inline constexpr const char* kJsonLengthField = "inference-header-content-length";

enum class Coding { kNone, kGzip, kDeflate };

// Its methods throw INVALID_ARGUMENT for a value that they cannot use.
struct RequestHead {
  // Empty if it is missing.
  std::string Field(const char* name) const;
  std::optional<int64_t> Number(const char* name) const;
  bool IsCompressed() const;
  // The one that the client likes best.
  Coding AcceptedCoding() const;

  std::string verb;
  std::string target;
  // By their names in lower case.
  std::map<std::string, std::string> fields;
  // Unknown for a body that comes in chunks.
  std::optional<int64_t> body_bytes;
};

struct ReplyHead {
  int status = 200;
  std::vector<std::pair<std::string, std::string>> fields = {{"Content-Type", "application/json"}};
};

int HttpStatusOf(const Error& error);
std::string ErrorJson(const Error& error);

}  // namespace cuboid::server
