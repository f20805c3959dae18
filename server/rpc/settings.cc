#include "server/rpc/settings.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <limits>
#include <sstream>

#include "server/rpc/credentials.h"
#include "server/rpc/log.h"
#include "server/schedule/error_text.h"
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

}  // namespace

Settings Resolve(const ServerOptions& options) {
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
  return {.threads = threads,
          .engine = {.machine = machine,
                     .workers = options.workers,
                     .threads_per_worker = threads_per_worker,
                     .max_queue = options.max_queue,
                     .memory = memory},
          .repository = {.directory = options.model_dir,
                         .machine = machine,
                         .plan_cache_bytes = std::min(memory.usable / 16, 256 * kMiB),
                         .model_bytes = memory.usable / 2,
                         .folding_bytes = std::min(memory.usable / 8, 1024 * kMiB)},
          .transport = transport_options,
          .grace_period = Seconds(options.grace_period)};
}

}  // namespace cuboid::server
