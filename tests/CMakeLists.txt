find_package(GTest REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)

add_custom_target(cuboid_tests)

# cuboid_test(NAME SOURCES globs... LIBRARIES targets...)
function(cuboid_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  add_executable(${name} ${sources})
  # Test bodies compile several times faster unoptimised; the reference loops are a library.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
  add_dependencies(cuboid_tests ${name})
endfunction()

cuboid_library(cuboid_test_support SOURCES reference/*.cc support/*.cc
  PUBLIC cuboid_graph PRIVATE Eigen3::Eigen)

cuboid_test(base_test SOURCES kernels/base/*.cc LIBRARIES cuboid_base)
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT CMAKE_CROSSCOMPILING)
  # The crew's tests again under ThreadSanitizer. They bring their own threads, since it cannot see
  # into libgomp.
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  cuboid_test(crew_tsan_test SOURCES kernels/base/crew_test.cc ../kernels/base/crew.cc
    ../kernels/base/loop.cc ../kernels/base/parallel.cc ../kernels/base/teams.cc
    ../kernels/base/cpus.cc ../kernels/base/shape.cc LIBRARIES OpenMP::OpenMP_CXX)
  set_target_properties(crew_tsan_test PROPERTIES UNITY_BUILD ON)
  target_include_directories(crew_tsan_test PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(crew_tsan_test PRIVATE -fsanitize=thread -g1)
  target_link_options(crew_tsan_test PRIVATE -fsanitize=thread)
endif()
cuboid_test(stencil_test SOURCES kernels/ops/stencil_test.cc kernels/ops/int16_test.cc
  kernels/graph/graph_test.cc LIBRARIES cuboid_test_support)
cuboid_test(winograd_test SOURCES kernels/ops/winograd_test.cc kernels/graph/upsampling_test.cc
  kernels/graph/tallies_test.cc LIBRARIES cuboid_test_support)
cuboid_test(generic_test SOURCES kernels/ops/generic_test.cc LIBRARIES cuboid_test_support)
cuboid_test(long_work_test SOURCES kernels/ops/long_work_test.cc LIBRARIES cuboid_test_support)
cuboid_test(rearrange_test SOURCES kernels/rearrange/*.cc LIBRARIES cuboid_test_support)
cuboid_test(sliding_window_test SOURCES kernels/graph/sliding_window_test.cc
  kernels/graph/grouping_test.cc kernels/graph/skip_background_test.cc kernels/graph/stages_test.cc
  LIBRARIES cuboid_test_support)
cuboid_test(api_test SOURCES kernels/api/*.cc LIBRARIES cuboid_kernels cuboid_test_support)
if(CUBOID_SERVICE)
  cuboid_test(client_test SOURCES client/client_test.cc client/files_and_load_test.cc
    LIBRARIES cuboid_load cuboid_v1_grpc)
  cuboid_test(resolution_test SOURCES client/resolution_test.cc
    LIBRARIES cuboid_client cuboid_v1_grpc)
  cuboid_test(builtin_test SOURCES server/models/builtin_test.cc
    LIBRARIES cuboid_models cuboid_test_support)
  cuboid_test(repository_test SOURCES server/models/repository_test.cc
    LIBRARIES cuboid_models cuboid_test_support)
  target_compile_definitions(repository_test PRIVATE
    CUBOID_DEMO_MODEL_DIR="${PROJECT_SOURCE_DIR}/scripts/demo_model")
  add_subdirectory(server)
  if(TARGET cuboid_cuda)
    add_subdirectory(cuda)
  endif()
endif()
