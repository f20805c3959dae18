// What the two services' codecs have in common.
#pragma once

#include <cstdint>
#include <string>

#include "server/rpc/codec/wire.h"
#include "server/schedule/job.h"

namespace cuboid::server {

struct DecodedRequest {
  std::string model;
  std::string version;
  std::string id;
  // Complete but for the model and the limit on the reply.
  JobRequest job;
};

// Appends an input without its elements. Throws INVALID_ARGUMENT for a bad shape or a name that
// came before.
JobInput& AddInput(JobRequest& job, const std::string& name, TensorSpec spec);

// Throws INVALID_ARGUMENT unless `data` has exactly the elements of `spec`.
Unpack RawElements(const std::string& name, const TensorSpec& spec, const Rope& data);

// Reads the fields of an encoded inference.InferTensorContents.
Unpack TypedElements(const std::string& name, const TensorSpec& spec, const Rope& contents);

inline int64_t Microseconds(Clock::duration time) {
  return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

}  // namespace cuboid::server
