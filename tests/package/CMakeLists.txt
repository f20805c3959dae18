# A user's project. tests/e2e/test_packages.py builds a copy of it against an installed Cuboid.
cmake_minimum_required(VERSION 3.22)
project(Consumer CXX)

find_package(Cuboid 0.1 REQUIRED)
add_executable(consumer consumer.cc)
target_link_libraries(consumer PRIVATE Cuboid::kernels Cuboid::client)
