// A pipeline, as a model: from a scan as it was saved to its labels. See docs/pipelines.md.
#pragma once

#include "server/models/model.h"
#include "server/models/onnx/onnx_model.h"

namespace cuboid {

// Reads pipeline.json in options.folder, and the networks that it names, which share
// options.weight_bytes. Throws INVALID_ARGUMENT for a pipeline that no scan could go through, and
// RESOURCE_EXHAUSTED for one that is too large.
ModelPtr LoadPipeline(const OnnxModelOptions& options);

}  // namespace cuboid
