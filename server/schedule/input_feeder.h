// Takes a job's inputs out of their messages and gives them to its execution: all at once, or piece
// by piece as the execution asks, from the request itself and from the chunks that follow it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "server/schedule/engine.h"
#include "server/schedule/inbox.h"
#include "server/schedule/job.h"
#include "server/schedule/job_plan.h"

namespace cuboid::server {

// Not thread-safe. All that it is given must outlive it, and it must outlive the execution.
class InputFeeder {
 public:
  InputFeeder(Engine& engine, std::vector<JobInput>& inputs, const JobPlan& job_plan, Inbox& inbox,
              JobObserver& observer, JobTimes& times)
      : engine_(engine),
        inputs_(inputs),
        job_plan_(job_plan),
        inbox_(inbox),
        observer_(observer),
        times_(times) {}

  // For a job that runs whole: the elements of each of the plan's inputs.
  std::vector<const std::byte*> UnpackAll(const Team& team);

  // For a chunked job: tells the observer that it is accepted, and what is still to come.
  void RequestUploads();
  // Whether a chunk has come, or none is needed.
  bool CanBegin() { return inbox_.drained() || TakeChunk(); }
  // Returns false if the next piece has not come yet.
  bool Feed(const Team& team, Execution& execution);

 private:
  const PlanInfo& info() const { return job_plan_.plan->info(); }
  JobInput& InputOf(int port) { return inputs_[job_plan_.request_input[port]]; }
  std::shared_ptr<Buffer> Unpacked(const Team& team, JobInput& input);
  bool FeedInline(const Team& team, Execution& execution);
  bool FeedChunk(const Team& team, Execution& execution);
  bool TakeChunk();
  std::byte* Staging(int64_t bytes);

  Engine& engine_;
  std::vector<JobInput>& inputs_;
  const JobPlan& job_plan_;
  Inbox& inbox_;
  JobObserver& observer_;
  JobTimes& times_;

  std::vector<std::shared_ptr<Buffer>> unpacked_;
  std::shared_ptr<Buffer> staging_;
  std::deque<int> inline_ports_;
  int64_t next_inline_box_ = 0;
  std::unique_ptr<InputChunk> next_chunk_;
};

}  // namespace cuboid::server
