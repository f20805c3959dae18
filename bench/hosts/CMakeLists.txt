find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(task_times task_times.cc)
target_link_libraries(task_times PRIVATE cuboid_models CLI11::CLI11 nlohmann_json::nlohmann_json)
# The engine's calls of cuboid::internal::ParallelFor go to task_times.cc, which times their tasks.
target_link_options(task_times PRIVATE
  -Wl,--wrap=_ZN6cuboid8internal11ParallelForERKNS_4TeamElPFvPKvliES5_)
