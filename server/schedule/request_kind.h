// Tells which requests cost the same, or about the same.
#pragma once

#include <cstddef>

#include "server/schedule/job.h"
#include "server/schedule/run_queue.h"

namespace cuboid::server {

// A hash that is the same for equal requests, as RequestKey defines them.
size_t ExactKindOf(const JobRequest& request);

// Its size is the elements of the volume: the input named "input", or else the largest. Its kind
// keeps of that shape only the size's power of two, so scans of similar sizes are of one kind.
Demand DemandOf(const JobRequest& request);

}  // namespace cuboid::server
