#include "server/rpc/server.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <limits>
#include <sstream>

#include "server/rpc/backend.h"
#include "server/rpc/catalog.h"
#include "server/rpc/log.h"
#include "server/rpc/transport.h"
#include "server/schedule/host.h"

namespace cuboid::server {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kLeastUsableBytes = 16 * kMiB;
constexpr int kComputeThreadsPerNetworkThread = 8;

Clock::duration Seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

int DefaultThreads() {
  const char* const variable = std::getenv("OMP_NUM_THREADS");
  if (variable == nullptr) return AvailableCpus();
  int wanted = 0;
  std::istringstream(variable) >> wanted;
  const int threads = wanted > 0 ? std::min(wanted, AvailableCpus()) : AvailableCpus();
  Log(wanted > 0 ? LogLevel::kInfo : LogLevel::kWarning,
      wanted > 0 ? "OMP_NUM_THREADS limits the threads; --threads overrides it"
                 : "OMP_NUM_THREADS is not a number of threads, and is ignored",
      {{"value", variable}});
  return threads;
}

// Empty for an empty path.
std::string ReadFile(const char* flag, const std::filesystem::path& path) {
  if (path.empty()) return "";
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  Require(!text.str().empty(), flag, " ", path, " is empty or cannot be read");
  return text.str();
}

std::vector<std::string> ReadTokens(const std::filesystem::path& path) {
  const std::string content = ReadFile("--token-file", path);
  std::istringstream text(content.substr(content.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  std::vector<std::string> tokens;
  for (std::string line; getline(text >> std::ws, line);) {
    if (line.starts_with('#')) continue;
    line.erase(line.find_last_not_of(" \t\r") + 1);
    // No client could send any other.
    Require(std::all_of(line.begin(), line.end(), [](char c) { return c >= ' ' && c <= '~'; }),
            "--token-file ", path, " holds a token that is not printable ASCII");
    tokens.push_back(line);
  }
  Require(path.empty() || !tokens.empty(), "--token-file ", path, " holds no token");
  return tokens;
}

std::string WithPort(const std::string& address, int port) {
  if (address.starts_with("unix:")) return address;
  return StrCat(address.substr(0, address.rfind(':')), ":", port);
}

// gRPC's buffers come from the heap. By default it would give their pages back and fault them in
// again for every large message, and keep freed memory in many arenas that no limit counts.
void TuneHeap(const MemoryShares& memory) {
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_MMAP_THRESHOLD, static_cast<int>(4 * kMiB));
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min(memory.usable / 8, 1024 * kMiB)));
}

}  // namespace

void Serve(const ServerOptions& options, const WaitForStop& wait_for_stop) {
  const int threads = options.threads > 0 ? options.threads : DefaultThreads();
  const int threads_per_worker = std::max(threads / options.workers, 1);
  const MemoryShares memory(
      options.memory_limit > 0 ? options.memory_limit : AvailableMemory() / 100 * 85, threads);
  Require(memory.usable >= kLeastUsableBytes, "a memory limit of ", ReadableBytes(memory.limit),
          " leaves no room for requests; raise --memory-limit");
  const int64_t max_message_bytes =
      std::min<int64_t>(options.max_message_size > 0 ? options.max_message_size : memory.limit / 4,
                        std::numeric_limits<int>::max());
  const Machine machine =
      options.isa.empty() ? Machine::Host() : Machine::Host(ParseIsa(options.isa));
  const TransportOptions transport_options = {
      .address = options.listen,
      .tls_certificate = ReadFile("--tls-cert", options.tls_cert),
      .tls_key = ReadFile("--tls-key", options.tls_key),
      .tls_client_ca = ReadFile("--tls-client-ca", options.tls_client_ca),
      .threads = static_cast<int>(CeilDiv(threads, kComputeThreadsPerNetworkThread)),
      .max_message_bytes = max_message_bytes,
      .stall_timeout = Seconds(options.stall_timeout),
      .max_connection_age = Seconds(options.max_connection_age)};
  TuneHeap(memory);
  Log(LogLevel::kInfo, "starting",
      {{"version", CUBOID_VERSION},
       {"threads", threads},
       {"workers", options.workers},
       {"isa", Name(machine.isa)},
       {"memory_limit", memory.limit}});

  Repository repository({.directory = options.model_dir,
                         .machine = machine,
                         .plan_cache_bytes = std::min(memory.usable / 16, 256 * kMiB),
                         .model_bytes = memory.usable / 2,
                         .folding_bytes = std::min(memory.usable / 8, 1024 * kMiB)});
  for (const IndexEntry& entry : repository.Index()) {
    if (!entry.model || entry.model->description().platform != "builtin") catalog::LogLoaded(entry);
  }
  Engine engine({.machine = machine,
                 .workers = options.workers,
                 .threads_per_worker = threads_per_worker,
                 .max_queue = options.max_queue,
                 .memory = memory,
                 .model_bytes = [&repository] { return repository.resident_bytes(); }});
  engine.ReleaseIdleMemory();
  Metrics metrics(engine);
  Scheduler disk({.workers = 2, .capacity = [] { return int64_t{0}; }});
  Backend backend = {repository,
                     engine,
                     metrics,
                     disk,
                     ReadTokens(options.token_file),
                     max_message_bytes,
                     transport_options.stall_timeout,
                     options.strict_readiness};
  if (!options.metrics_listen.empty()) {
    const int port = metrics.Expose(options.metrics_listen);
    Log(LogLevel::kInfo,
        StrCat("metrics on http://", WithPort(options.metrics_listen, port), "/metrics"));
  }
  const Transport transport(transport_options, MakeServices(backend), engine);
  Log(LogLevel::kInfo, StrCat("listening on ", WithPort(options.listen, transport.port())));

  while (!wait_for_stop(std::numeric_limits<int>::max())) {
  }
  backend.draining = true;
  Log(LogLevel::kInfo, "draining", {{"calls", backend.inference_calls.load()}});
  const Clock::time_point end = Clock::now() + Seconds(options.grace_period);
  while (backend.inference_calls > 0 && Clock::now() < end && !wait_for_stop(10)) {
  }
  Log(LogLevel::kInfo, "stopping", {{"unfinished_calls", backend.inference_calls.load()}});
}

}  // namespace cuboid::server
