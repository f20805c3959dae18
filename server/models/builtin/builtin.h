// The operators that every server offers as models.
#pragma once

#include <vector>

#include "kernels/simd/isa.h"
#include "server/models/model.h"

namespace cuboid {

std::vector<ModelPtr> BuiltinModels(const Machine& machine);

}  // namespace cuboid
