#include "kernels/graph/step_order.h"

#include <algorithm>

namespace cuboid {

StepOrder::StepOrder(const Program& program) : program_(program), states_(program.tasks.size()) {
  for (int index = 0; index < std::ssize(states_); ++index) {
    const Task& task = program.tasks[index];
    std::vector<Read>& reads = states_[index].reads;
    for (int i = 0; i < std::ssize(task.inputs); ++i) {
      reads.push_back({&task.inputs[i], task.op ? std::optional(i) : std::nullopt});
    }
    task.epilogue.ForEach([&](const Operand& operand, bool) { reads.push_back({&operand}); });
    StartSlab(index, 0);
  }
  FindRunnableGoal();
}

void StepOrder::Advance() {
  const Step step = current();
  StartSlab(step.task, step.planes.end);
  FindRunnableGoal();
}

void StepOrder::StartSlab(int task, int64_t begin) {
  const OperatorPtr& op = program_.tasks[task].op;
  const int64_t wanted = program_.tasks[task].slab_planes;
  const int64_t end = program_.tasks[task].planes;
  State& state = states_[task];
  state.next = {begin, begin};
  if (begin < end) state.next.end = op ? op->SlabEnd(begin, wanted) : std::min(begin + wanted, end);
  for (Read& read : state.reads) {
    const int64_t planes = program_.stores[read.operand->store].planes();
    if (state.next.empty()) {
      read.needed = {planes, planes};
    } else if (read.operand->needs_whole_store) {
      read.needed = {0, planes};
    } else if (read.operator_input) {
      read.needed = op->InputPlanes(*read.operator_input, state.next).value_or(Range{0, planes});
    } else {
      read.needed = state.next;
    }
  }
}

bool StepOrder::Reached(Goal goal) const {
  return states_[goal.task].next.empty() || states_[goal.task].next.begin >= goal.end;
}

std::optional<StepOrder::Goal> StepOrder::FirstUnmetNeed(int task) const {
  for (const Read& read : states_[task].reads) {
    for (const int producer : read.operand->producers) {
      const Goal goal = {producer, read.needed.end};
      if (!Reached(goal)) return goal;
    }
  }
  return std::nullopt;
}

std::optional<StepOrder::Goal> StepOrder::NextPortGoal() const {
  // Outputs advance side by side, so that what they share need not be kept whole.
  std::optional<Goal> least;
  double least_share = 2;
  const auto tasks = static_cast<int>(states_.size());
  for (int task = tasks - static_cast<int>(program_.outputs.size()); task < tasks; ++task) {
    const Range next = states_[task].next;
    if (next.empty()) continue;
    const double share =
        static_cast<double>(next.end) / static_cast<double>(program_.tasks[task].planes);
    if (share < least_share) {
      least = {task, next.end};
      least_share = share;
    }
  }
  if (least || program_.transfer == Transfer::kWhole) return least;
  // Planes that no output needs are uploaded all the same.
  for (int task = 0; task < tasks; ++task) {
    const Goal all = {task, program_.tasks[task].planes};
    if (program_.tasks[task].kind == Task::Kind::kReceive && !Reached(all)) return all;
  }
  return std::nullopt;
}

void StepOrder::FindRunnableGoal() {
  while (!goals_.empty() && Reached(goals_.back())) goals_.pop_back();
  while (const auto goal = goals_.empty() ? NextPortGoal() : FirstUnmetNeed(goals_.back().task)) {
    goals_.push_back(*goal);
  }
}

}  // namespace cuboid
