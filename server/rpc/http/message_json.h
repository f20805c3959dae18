// The Open Inference Protocol's messages in their JSON form. Protobuf's own JSON form differs: it
// writes 64-bit integers as strings, and wraps each parameter in an object.
#pragma once

#include <google/protobuf/message.h>

#include "server/rpc/http/json_splitter.h"

namespace cuboid::server {

Json ToJson(const google::protobuf::Message& message);

}  // namespace cuboid::server
