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
  bool mirror = false;
};

Array5 SlideWindows(const Array5& volume, const Sliding& sliding,
                    const std::function<Array5(const Array5&)>& network);

}  // namespace cuboid::reference
