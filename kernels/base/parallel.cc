#include "kernels/base/parallel.h"

#include <omp.h>

#include "kernels/base/crew.h"
#include "kernels/base/loop.h"
#include "kernels/base/status.h"
#include "kernels/base/subnormals.h"

namespace cuboid {

void Team::CheckCancelled() const {
  if (IsCancelled(*this)) Fail(StatusCode::kCancelled, "the request was cancelled");
}

void internal::ParallelFor(const Team& team, int64_t tasks, TaskFunction function,
                           const void* closure) {
  if (team.threads == 1 || tasks <= 1) {
    const FlushSubnormals flush;
    for (int64_t task = 0; task < tasks && !IsCancelled(team); ++task) function(closure, task, 0);
  } else if (Loop loop(team, tasks, function, closure); Crew* const crew = Crew::Led()) {
    crew->Run(loop);
  } else {
#pragma omp parallel num_threads(team.threads)
    loop.RunTasks(omp_get_thread_num());
  }
  team.CheckCancelled();
}

}  // namespace cuboid
