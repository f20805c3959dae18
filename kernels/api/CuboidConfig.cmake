# find_package(Cuboid) defines Cuboid::kernels, the engine as a C++ library.

include(CMakeFindDependencyMacro)
find_dependency(OpenMP COMPONENTS CXX)
find_dependency(Eigen3 3.4 NO_MODULE)
include(${CMAKE_CURRENT_LIST_DIR}/CuboidKernels.cmake)
