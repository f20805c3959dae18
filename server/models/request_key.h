// The one rule for when two requests ask for the same work, as strings that can be compared.
#pragma once

#include <string>
#include <vector>

#include "server/models/model.h"

namespace cuboid {

// Equal for requests to one model with the same input names, types and shapes, the same outputs,
// and the same parameters. Those that change no result, such as `timeout`, are left out.
std::string RequestKey(const void* model, const std::vector<RequestInput>& inputs,
                       const Parameters& parameters, const std::vector<std::string>& outputs);

// Equal for requests that can share a plan: they also agree on the values of the inputs that decide
// shapes, and on the options for planning.
std::string PlanKey(const Model& model, const PlanRequest& request);

}  // namespace cuboid
