// Draws the three middle slices of a volume side by side.
#pragma once

#include <optional>
#include <string>

#include "client/formats/array.h"
#include "client/formats/geometry.h"

namespace cuboid::client {

// Both arrays have the same three axes, and at least one is given. The image is grey, and labels
// other than 0 are coloured over it. With a known orientation the panels are sagittal, coronal and
// axial, upright, with the subject's right on the right. Returns the bytes of a PNG file.
std::string DrawPreview(const std::optional<Array>& image, const std::optional<Array>& labels,
                        const Geometry& geometry);

}  // namespace cuboid::client
