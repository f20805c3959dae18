#include "kernels/simd/target.h"
