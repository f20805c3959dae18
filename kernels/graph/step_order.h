// The order in which a program's slabs run: a task runs only when a later one needs its planes.
// The planner follows it to size the rings and each execution follows it again, so a plan keeps no
// list that would grow with the depth.
#pragma once

#include <optional>
#include <vector>

#include "kernels/graph/program.h"

namespace cuboid {

class StepOrder {
 public:
  struct Step {
    int task;
    Range planes;
  };
  struct Read {
    const Operand* operand;
    std::optional<int> operator_input;  // Otherwise it reads the planes that the task writes.
    Range needed;                       // By the task's next slab, in the store's planes.
  };

  // The program must outlive it, and have its tasks' `slab_planes`.
  explicit StepOrder(const Program& program);

  bool done() const { return goals_.empty(); }
  Step current() const { return {goals_.back().task, states_[goals_.back().task].next}; }
  void Advance();

  // These stay where they are, and change as the order advances.
  const std::vector<Read>& reads(int task) const { return states_[task].reads; }

 private:
  struct State {
    Range next;  // Empty once the task is finished.
    std::vector<Read> reads;
  };
  struct Goal {
    int task;
    int64_t end;
  };

  void StartSlab(int task, int64_t begin);
  bool Reached(Goal goal) const;
  std::optional<Goal> FirstUnmetNeed(int task) const;
  std::optional<Goal> NextPortGoal() const;
  void FindRunnableGoal();

  const Program& program_;
  std::vector<State> states_;
  // A stack of its own, because a graph may be thousands of nodes deep.
  std::vector<Goal> goals_;
};

}  // namespace cuboid
