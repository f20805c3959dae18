#include "server/schedule/planning_errand.h"

#include <utility>

#include "server/schedule/stopwatch.h"

namespace cuboid::server {

std::shared_ptr<PlanningErrand> PlanningErrand::Send(Engine& engine, const JobRequest& request,
                                                     std::function<void()> on_done) {
  auto errand = std::make_shared<PlanningErrand>();
  errand->request_ = request;
  errand->on_done_ = std::move(on_done);
  errand->work_ = [self = errand.get(), &engine] { self->Run(engine); };
  engine.planners().Add(request.model.get(),
                        std::shared_ptr<const Planners::Work>(errand, &errand->work_));
  return errand;
}

void PlanningErrand::Abandon() {
  const std::scoped_lock lock(mutex_);
  abandoned_ = true;
}

void PlanningErrand::Run(Engine& engine) {
  waited = Clock::now() - sent_;
  try {
    const Stopwatch stopwatch(duration);
    result = PlanJob(engine, request_, {1, &abandoned_});
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  request_ = {};
  const std::scoped_lock lock(mutex_);
  done = true;
  if (!abandoned_) on_done_();
}

}  // namespace cuboid::server
