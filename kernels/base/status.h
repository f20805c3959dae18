// The one exception type that Cuboid throws on purpose. Its message is written for the user.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels/base/text.h"

namespace cuboid {

// Numbered as gRPC numbers them.
enum class StatusCode {
  kOk = 0,
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kOutOfRange = 11,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

class Error : public std::runtime_error {
 public:
  Error(StatusCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  StatusCode code() const { return code_; }

 private:
  StatusCode code_;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(StatusCode code, const Parts&... message) {
  throw Error(code, StrCat(message...));
}

// Refuses bad input. The message is only formatted on failure.
template <typename... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) Fail(StatusCode::kInvalidArgument, message...);
}

}  // namespace cuboid
