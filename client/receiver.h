// Checks the replies of a stream and delivers their chunks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "client/client.h"
#include "cuboid/v1/cuboid.pb.h"

namespace cuboid::client {

// Runs `check` on something that the server said. If it fails, the fault is not the caller's.
template <typename Check>
auto CheckReply(const Check& check) {
  try {
    return check();
  } catch (const Error& error) {
    if (error.code() != StatusCode::kInvalidArgument) throw;
    Fail(StatusCode::kDataLoss, "the server's reply is malformed: ", error.what());
  }
}

std::vector<TensorInfo> DecodeTensorInfos(
    const google::protobuf::RepeatedPtrField<v1::TensorInfo>& infos);

class Receiver {
 public:
  explicit Receiver(const RunOptions& options) : options_(options) {}

  void Take(const v1::RunResponse& response);
  // Throws unless every element of every output came exactly once.
  Result Finish();

  int64_t received_bytes() const { return received_bytes_; }
  int64_t total_bytes() const { return total_bytes_; }

 private:
  struct Output {
    TensorInfo info;
    std::byte* destination = nullptr;
    uint64_t fingerprint = 0;
  };

  void Accept(const v1::Acceptance& acceptance);
  void Deliver(const v1::Chunk& chunk);

  const RunOptions& options_;
  std::vector<Output> outputs_;
  Result result_;
  bool accepted_ = false;
  bool summarized_ = false;
  int64_t received_bytes_ = 0;
  int64_t total_bytes_ = 0;
};

}  // namespace cuboid::client
