// Finds out whether a network's input or output has its channels last, as Keras exports them.
//
// An ONNX file does not say so. But its convolutions take channels first, so the transposes between
// a port and the nearest convolution show where the port has them.
#pragma once

#include <string>

#include "server/models/onnx/network.h"

namespace cuboid::importer {

// False also where nothing shows it.
bool HasChannelsLast(const Network& network, const std::string& port);

}  // namespace cuboid::importer
