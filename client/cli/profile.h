// Presents where a request's computing time went.
#pragma once

#include <string>
#include <vector>

#include "client/client.h"

namespace cuboid::client {

// One table of the nodes in the order in which they ran, and one of the totals by kind.
std::string FormatProfile(const std::vector<NodeProfile>& nodes);

// JSON in the Trace Event Format, which Perfetto and chrome://tracing open.
std::string ToChromeTrace(const std::vector<NodeProfile>& nodes);

}  // namespace cuboid::client
