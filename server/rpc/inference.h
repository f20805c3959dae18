// The calls that run a model. Each is a codec around a Job.
#pragma once

#include <memory>

#include "server/rpc/backend.h"
#include "server/rpc/call.h"

namespace cuboid::server {

std::shared_ptr<Handler> MakeRunHandler(Backend& backend, std::shared_ptr<Call> call);
std::shared_ptr<Handler> MakeInferHandler(Backend& backend, std::shared_ptr<Call> call);
// The same, under a name of its own in the metrics and the log.
std::shared_ptr<Handler> MakeHttpInferHandler(Backend& backend, std::shared_ptr<Call> call);
std::shared_ptr<Handler> MakeStreamInferHandler(Backend& backend, std::shared_ptr<Call> call);

}  // namespace cuboid::server
