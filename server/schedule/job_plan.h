// Chooses a request's plan and works out all the memory that its job will hold.
#pragma once

#include <cstdint>
#include <vector>

#include "server/schedule/engine.h"
#include "server/schedule/job.h"

namespace cuboid::server {

// How many batches of results may be on their way out before a job pauses.
inline constexpr int kMaxBatchesOut = 3;

struct JobPlan {
  PlanPtr plan;
  bool whole = false;
  // For each of the plan's inputs, its index in the request.
  std::vector<int> request_input;
  // The room that one batch of a chunked transfer needs.
  int64_t batch_bytes = 0;
  // The execution's memory, the request's message, and tensors or chunks in transit. The plan
  // itself is left out, because jobs share it.
  int64_t bytes = 0;
  // The part of that which results may still hold after the job has finished.
  int64_t result_bytes = 0;
};

// Throws the model's errors, and RESOURCE_EXHAUSTED if the job could never run.
JobPlan PlanJob(Engine& engine, const JobRequest& request, const Team& team);

}  // namespace cuboid::server
