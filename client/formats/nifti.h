// Single-file NIfTI-1 and NIfTI-2. Arrays have the axes (i, j, k, ...), with i fastest in the file.
#pragma once

#include <optional>
#include <string>

#include "client/formats/array.h"
#include "client/formats/geometry.h"

namespace cuboid::client {

struct Volume {
  Array array;
  std::optional<Geometry> geometry;  // NIfTI files have one.
};

// A plain file is mapped, and a gzipped one is inflated into memory.
Volume ReadNifti(const std::string& path);

// Writes the header and gives the voxels' place: in the file, or in memory if its name ends in .gz.
// Types that NIfTI lacks are widened: BOOL to UINT8, FP16 and BF16 to FP32.
Array CreateNifti(PendingFile& file, TensorSpec spec, const Geometry& geometry);

// Call once the voxels are filled in.
void FinishNifti(PendingFile& file, const Array& voxels);

}  // namespace cuboid::client
