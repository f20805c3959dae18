find_package(Protobuf REQUIRED)

cuboid_library(cuboid_client SOURCES *.cc PUBLIC cuboid_base PRIVATE cuboid_v1_proto PkgConfig::GRPC)
