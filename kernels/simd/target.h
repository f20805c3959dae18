// The first include of every *_kernels.cc file, each of which is compiled once per instruction
// set. Code that uses vectors goes between HWY_BEFORE_NAMESPACE() and HWY_AFTER_NAMESPACE(), in
// namespace cuboid::HWY_NAMESPACE. The portable build has vectors of one lane.
#pragma once

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/simd/isa.h"

namespace cuboid {

constexpr Isa kCompiledIsa = Isa::CUBOID_ISA;

namespace HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
}

}  // namespace cuboid
