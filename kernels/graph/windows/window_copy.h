// Moves one window's voxels: out of the volume on the way to a network, and back from their flipped
// places once it has run. In `flip`, bit i says whether axis i is flipped.
#pragma once

#include "kernels/graph/windows/window_kernel.h"

namespace cuboid {

// Fills `window` from the ring `volume`, and pads it where the volume is smaller.
void CutWindow(const WindowKernel& kernel, const Team& team, const Planes& volume,
               const WindowPlace& place, int flip, float* window);

// Adds the scores of a flipped window to `sum`, which is not flipped.
void AddUnflipped(const WindowKernel& kernel, const Team& team, const float* scores, int flip,
                  float* sum);

}  // namespace cuboid
