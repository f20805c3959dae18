// Turns a network into a Graph for one request's shapes.
#pragma once

#include <string>
#include <vector>

#include "kernels/graph/graph.h"
#include "server/models/model.h"
#include "server/models/onnx/network.h"

namespace cuboid::importer {

// The inputs whose values reach a place where they decide a shape.
std::vector<std::string> ShapeDecidingInputs(const Network& network);

// Adds the network to an empty graph, with a port for each of `inputs` and `outputs`, of which
// none stands for all. With `argmax`, each output is the index of its best channel. Throws
// INVALID_ARGUMENT, naming the input or the node and its shapes, for whatever does not fit.
void Lower(const Network& network, const std::vector<RequestInput>& inputs,
           std::vector<std::string> outputs, bool argmax, Graph& graph);

}  // namespace cuboid::importer
