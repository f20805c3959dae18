// The packed weights of a sliding-window node's networks. They are packed once, ahead of all
// windows, and copied to each NUMA node if the kernel has planned for that.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/graph/windows/window_kernel.h"

namespace cuboid {

class NetworkWeights {
 public:
  // Both must outlive it.
  NetworkWeights(const WindowKernel& kernel, const Bindings& bindings);

  bool is_ready() const { return network_ == kernel_.networks().size(); }
  // Packs those of one more action.
  void Step(const Team& team);

  const PackedWeights& For(int group, size_t network) const {
    return copies_[group % copies_.size()][network];
  }

 private:
  void CopyToNodes(const Team& team, const Buffer& packed);

  const WindowKernel& kernel_;
  const Bindings& bindings_;
  std::vector<std::vector<PackedWeights>> copies_;  // For each copy, and each network.
  size_t network_ = 0;
  size_t action_ = 0;
};

}  // namespace cuboid
