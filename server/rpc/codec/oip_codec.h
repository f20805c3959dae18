// The Open Inference Protocol's ModelInfer messages.
#pragma once

#include <string>

#include "server/rpc/codec/request.h"

namespace cuboid::server {

// Throws INVALID_ARGUMENT. `request` has the model's name and the id as soon as they are known.
void DecodeInferRequest(const Rope& message, DecodedRequest& request);

Outgoing EncodeInferResponse(const std::string& model, const std::string& version,
                             const std::string& id, const JobResult& result);

// The two forms of a ModelStreamInferResponse.
Outgoing EncodeStreamResponse(Outgoing infer_response);
Outgoing EncodeStreamError(const std::string& id, const std::string& message);

}  // namespace cuboid::server
