add_subdirectory(kernels)
if(CUBOID_SERVICE)
  add_subdirectory(rpc)
endif()
