// Sliding-window inference on a whole padded volume [N, D, H, W, C], in double precision.
#pragma once

#include <functional>

#include "tests/reference/stencil.h"

namespace cuboid::reference {

struct Sliding {
  Triple window;
  double overlap = 0;
  bool gaussian = false;
  bool nnunet = false;
  // Bit i says whether axis i may be flipped.
  int mirror = 0;
};

Array5 SlideWindows(const Array5& volume, const Sliding& sliding,
                    const std::function<Array5(const Array5&)>& network);

}  // namespace cuboid::reference
