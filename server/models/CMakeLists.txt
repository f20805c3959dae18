find_package(Protobuf REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
# Only the generated protobuf classes. ONNX's own CMake package would bring in its whole library.
find_library(ONNX_PROTO_LIBRARY onnx_proto REQUIRED)

add_library(cuboid_triton_config STATIC triton_config.proto)
protobuf_generate(TARGET cuboid_triton_config APPEND_PATH)
target_include_directories(cuboid_triton_config SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(cuboid_triton_config PUBLIC protobuf::libprotobuf)

cuboid_library(cuboid_models SOURCES *.cc builtin/*.cc onnx/*.cc onnx/operators/*.cc pipeline/*.cc
  PUBLIC cuboid_graph PRIVATE ${ONNX_PROTO_LIBRARY} cuboid_triton_config Eigen3::Eigen nlohmann_json::nlohmann_json)
target_compile_definitions(cuboid_models PRIVATE ONNX_ML=1 ONNX_NAMESPACE=onnx)
