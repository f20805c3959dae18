// The messages of cuboid.v1.Inference/Run.
#pragma once

#include <string>
#include <vector>

#include "server/rpc/codec/request.h"

namespace cuboid::server {

// Throws INVALID_ARGUMENT. `request` has the model's name and the id as soon as they are known.
void DecodeRunHeader(const Rope& message, DecodedRequest& request);

// Decodes the messages that follow a header.
class ChunkDecoder {
 public:
  ChunkDecoder() = default;
  explicit ChunkDecoder(const JobRequest& header);

  // Throws INVALID_ARGUMENT unless the message is a box of an input that is still to come.
  InputChunk Decode(const Rope& message) const;

 private:
  struct Input {
    std::string name;
    TensorSpec spec;
    bool in_header;
  };
  std::vector<Input> inputs_;
};

Outgoing EncodeAcceptance(const std::string& version, const PlanInfo& plan, const Uploads& uploads);
Outgoing EncodeChunks(const OutputBatch& batch);
// The summary, and for a job that ran whole also its acceptance and results.
Outgoing EncodeRunEnd(const std::string& version, const JobResult& result);

}  // namespace cuboid::server
