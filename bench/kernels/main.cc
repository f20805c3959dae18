// Times one workload at a time on request, so that bench/run can interleave it with the peers that
// live in other processes. Each line of the standard input gets one line in reply:
//
//   prepare ENGINE WORKLOAD   "ok ERROR" after one checked run, or "unsupported"
//   run ENGINE                the milliseconds of one run of what that engine last prepared
#include <omp.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <map>

#include "bench/kernels/engines.h"
#include "kernels/base/status.h"

namespace cuboid::bench {
namespace {

void Serve(const std::vector<Workload>& workloads, Isa isa, int threads) {
  const std::map<std::string, Engine> engines = {{"cuboid", PrepareCuboid},
                                                 {"onednn", PrepareOneDnn},
                                                 {"eigen", PrepareEigen},
                                                 {"peak", PreparePeak},
                                                 {"memcpy", PrepareMemcpy}};
  std::map<std::string, std::unique_ptr<Problem>> problems;
  std::map<std::string, Prepared> ready;
  for (std::string command, engine, name; std::cin >> command >> engine; std::cout.flush()) {
    if (command == "run") {
      std::cout << ready.at(engine).run() << '\n';
      continue;
    }
    std::cin >> name;
    const auto workload = std::find_if(workloads.begin(), workloads.end(),
                                       [&](const Workload& w) { return w.name == name; });
    Require(command == "prepare" && workload != workloads.end(), "cannot ", command, " ", name);
    ready.erase(engine);
    Problem& problem = *(problems[engine] = std::make_unique<Problem>(*workload));
    const std::optional<Prepared> prepared = engines.at(engine)(problem, isa, threads);
    if (!prepared) {
      std::cout << "unsupported\n";
      continue;
    }
    ready[engine] = *prepared;
    prepared->run();
    if (prepared->publish) prepared->publish();
    std::cout << "ok " << (prepared->publish ? problem.Error() : 0) << '\n';
  }
}

}  // namespace
}  // namespace cuboid::bench

int main(int argc, char** argv) try {
  std::string path;
  std::string isa(Name(cuboid::SupportedIsas().back()));
  int threads = omp_get_max_threads();
  CLI::App app("Times Cuboid's kernels and their native peers for bench/run.");
  app.add_option("workloads", path)->required()->check(CLI::ExistingFile);
  app.add_option("--threads", threads)->check(CLI::PositiveNumber);
  app.add_option("--isa", isa, "Cuboid's instruction set; ONEDNN_MAX_CPU_ISA sets oneDNN's");
  CLI11_PARSE(app, argc, argv);
  omp_set_num_threads(threads);
  cuboid::bench::Serve(cuboid::bench::ReadWorkloads(path), cuboid::ParseIsa(isa), threads);
} catch (const std::exception& error) {
  std::cerr << "kernel_bench: " << error.what() << '\n';
  return 1;
}
