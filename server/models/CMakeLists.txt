find_package(Protobuf REQUIRED)
# Only the generated protobuf classes. ONNX's own CMake package would bring in its whole library.
find_library(ONNX_PROTO_LIBRARY onnx_proto REQUIRED)

cuboid_library(cuboid_models SOURCES *.cc builtin/*.cc onnx/*.cc
  PUBLIC cuboid_graph PRIVATE ${ONNX_PROTO_LIBRARY} protobuf::libprotobuf)
target_compile_definitions(cuboid_models PRIVATE ONNX_ML=1 ONNX_NAMESPACE=onnx)
