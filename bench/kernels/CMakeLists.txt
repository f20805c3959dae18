# The kernel benchmark is built where ONEDNN_ROOT holds oneDNN 3, as bench/run arranges.
find_library(ONEDNN_LIBRARY dnnl PATHS ${ONEDNN_ROOT}/lib NO_DEFAULT_PATH)
if(NOT ONEDNN_LIBRARY)
  return()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)

# A shared object keeps the baselines' machine-specific code apart from Cuboid's.
add_library(kernel_baselines SHARED eigen_engine.cc limits.cc)
target_compile_options(kernel_baselines PRIVATE -O3 -march=native -ffp-contract=fast
  -Wno-uninitialized -Wno-maybe-uninitialized)
target_include_directories(kernel_baselines PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kernel_baselines PRIVATE Eigen3::Eigen)

add_executable(kernel_bench main.cc workload.cc cuboid_engine.cc onednn_engine.cc)
target_include_directories(kernel_bench SYSTEM PRIVATE ${ONEDNN_ROOT}/include)
target_link_libraries(kernel_bench PRIVATE kernel_baselines cuboid_graph ${ONEDNN_LIBRARY}
  OpenMP::OpenMP_CXX)
# oneDNN brings a newer C++ runtime, which is found beside it when the program starts.
target_link_options(kernel_bench PRIVATE -Wl,--allow-shlib-undefined)
