# find_package(Cuboid [COMPONENTS kernels client]) gives Cuboid::kernels and Cuboid::client.
# Only the client needs gRPC. Without COMPONENTS, all that was installed is loaded.

include(CMakeFindDependencyMacro)

find_dependency(OpenMP COMPONENTS CXX)
find_dependency(Eigen3 3.4 NO_MODULE)
include(${CMAKE_CURRENT_LIST_DIR}/kernels.cmake)

if(EXISTS ${CMAKE_CURRENT_LIST_DIR}/client.cmake
   AND (NOT Cuboid_FIND_COMPONENTS OR "client" IN_LIST Cuboid_FIND_COMPONENTS))
  find_dependency(Protobuf)
  find_dependency(PkgConfig)
  pkg_check_modules(GRPC QUIET IMPORTED_TARGET grpc++)
  if(GRPC_FOUND)
    include(${CMAKE_CURRENT_LIST_DIR}/client.cmake)
  else()
    set(Cuboid_FOUND FALSE)
    set(Cuboid_NOT_FOUND_MESSAGE "Cuboid::client needs gRPC (libgrpc++-dev)")
    return()
  endif()
endif()

foreach(component IN LISTS Cuboid_FIND_COMPONENTS)
  if(NOT TARGET Cuboid::${component} AND Cuboid_FIND_REQUIRED_${component})
    set(Cuboid_FOUND FALSE)
    set(Cuboid_NOT_FOUND_MESSAGE "this installation has no component ${component}")
  endif()
endforeach()
