// Trades speed for memory by changing the algorithms of a program's tasks, before it is scheduled.
#pragma once

#include "kernels/graph/program.h"

namespace cuboid {

// These two make the trades that are worth it whatever the memory budget.
void UseShallowerSlabs(Program& program);
void UseLighterWeights(Program& program);

// Gives the operator that holds the most memory a leaner algorithm. False if none has one.
bool MakeLeaner(Program& program);
Program Leanest(Program program);

}  // namespace cuboid
