// Each built-in operator is a function from a checked request to a plan, and a line in builtin.cc.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kernels/base/layout.h"
#include "kernels/graph/plan.h"
#include "kernels/simd/isa.h"
#include "server/models/model.h"
#include "server/models/parameters.h"

namespace cuboid::builtin {

// A request with the inputs that its operator requires, and no others.
struct Call {
  std::string_view name;
  const Machine& machine;
  const PlanRequest& request;

  std::optional<TensorSpec> Find(std::string_view input) const;
  TensorSpec Input(std::string_view input = "input") const;
  // Refuses any parameter that is not `known`.
  ParameterReader Read(const std::vector<std::string_view>& known) const {
    return {request.parameters, name, known};
  }
};

// Required, unless there is a `usual` format, whose kind (data or filter) it must then have.
Format ReadFormat(const ParameterReader& parameters, std::string_view name,
                  std::optional<Format> usual = std::nullopt);

PlanPtr Conv3d(const Call& call);
PlanPtr Conv3dTranspose(const Call& call);
PlanPtr MaxPool3d(const Call& call);
PlanPtr AvgPool3d(const Call& call);
PlanPtr Transpose(const Call& call);
PlanPtr SpaceToBatch(const Call& call);
PlanPtr BatchToSpace(const Call& call);
PlanPtr ConvertLayout(const Call& call);

}  // namespace cuboid::builtin
