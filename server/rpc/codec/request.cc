#include "server/rpc/codec/request.h"

#include <utility>

namespace cuboid::server {

JobInput& AddInput(JobRequest& job, const std::string& name, TensorSpec spec) {
  for (const JobInput& earlier : job.inputs) {
    Require(earlier.name != name, "input '", name, "' is given twice");
  }
  try {
    spec.bytes();
  } catch (const Error& error) {
    Fail(error.code(), "input '", name, "' has the shape ", spec.shape, ": ", error.what());
  }
  return job.inputs.emplace_back(JobInput{name, std::move(spec)});
}

Unpack RawElements(const std::string& name, const TensorSpec& spec, const Rope& data) {
  Require(data.size() == spec.bytes(), "input '", name, "' came with ", data.size(), " bytes, but ",
          spec.type, " of shape ", spec.shape, " takes ", spec.bytes());
  if (spec.type != DataType::kBool) {
    return [data](const Team& team, std::byte* target) { data.CopyTo(team, target); };
  }
  // A C++ bool must be 0 or 1, and NumPy takes any other byte as true.
  return [data](const Team& team, std::byte* target) {
    data.CopyTo(team, target);
    for (std::byte& value : std::span(target, data.size())) {
      value = static_cast<std::byte>(value != std::byte{0});
    }
  };
}

}  // namespace cuboid::server
