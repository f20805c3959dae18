# libFuzzer targets. They need Clang:
#   cmake -B build/fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DCUBOID_FUZZ=ON
#   cmake --build build/fuzz --target request_fuzzer

# cuboid_fuzzer(NAME LIBRARIES...) builds NAME.cc.
function(cuboid_fuzzer name)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endfunction()

cuboid_fuzzer(npy_fuzzer cuboid_formats)
cuboid_fuzzer(request_fuzzer cuboid_codec)
cuboid_fuzzer(onnx_fuzzer cuboid_models)
