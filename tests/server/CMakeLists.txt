cuboid_test(schedule_test SOURCES schedule_test.cc run_queue_test.cc LIBRARIES cuboid_schedule)

# The same tests with the scheduler's own files under ThreadSanitizer, which mixes with no other.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT CMAKE_CROSSCOMPILING)
  cuboid_test(schedule_tsan_test
    SOURCES schedule_test.cc ${PROJECT_SOURCE_DIR}/server/schedule/*.cc LIBRARIES cuboid_models)
  target_compile_options(schedule_tsan_test PRIVATE -fsanitize=thread -g1)
  target_link_options(schedule_tsan_test PRIVATE -fsanitize=thread)
endif()

# The C++ example of docs/api.md, which tests/e2e runs.
set(page ${PROJECT_SOURCE_DIR}/docs/api.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REGEX MATCH "```cpp\n([^`]*)```" text "${text}")
file(CONFIGURE OUTPUT api_example.cc CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(api_example ${CMAKE_CURRENT_BINARY_DIR}/api_example.cc)
target_link_libraries(api_example PRIVATE cuboid_client)
