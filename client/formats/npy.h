// NumPy's .npy format, versions 1 to 3.
#pragma once

#include <memory>
#include <string>

#include "client/formats/array.h"

namespace cuboid::client {

// A view of the array in a file's bytes. `path` is for messages.
Array ParseNpy(std::shared_ptr<Storage> file, const std::string& path);

// Writes the header and maps the elements. BF16, which NumPy lacks, is stored as FP32.
Array CreateNpy(PendingFile& file, TensorSpec spec);

}  // namespace cuboid::client
