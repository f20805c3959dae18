// Draws the three middle slices of a volume side by side, as the bytes of a PNG file. With a known
// orientation they are sagittal, coronal and axial, upright, and marked with the subject's sides.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "client/formats/array.h"
#include "client/formats/geometry.h"

namespace cuboid::client {

// Labels other than 0 are drawn in colour, and listed in a legend.
struct Overlay {
  Array labels;
  // Where the labels lie on the image's grid, whose axes they share.
  GridMap grid = kSameGrid;
  std::map<uint32_t, std::string> names;
};

// Arrays have three axes, and at least one is given. `geometry` is the image's, if there is one.
std::string DrawPreview(const std::optional<Array>& image, const std::optional<Overlay>& overlay,
                        const Geometry& geometry);

}  // namespace cuboid::client
