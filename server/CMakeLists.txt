find_package(Protobuf REQUIRED)
