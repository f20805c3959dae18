find_package(Protobuf REQUIRED)
add_subdirectory(models)
