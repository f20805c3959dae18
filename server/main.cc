// cuboid-server: flags, signals and the exit code.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <limits>
#include <map>
#include <regex>
#include <string>

#include "server/rpc/log.h"
#include "server/rpc/server.h"

namespace cuboid::server {
namespace {

constexpr const char* kExamples = R"(Every flag is also an environment variable, as shown. Examples:
  cuboid-server
  cuboid-server --model-dir models --memory-limit 768M --metrics-listen 127.0.0.1:8002
  cuboid-server --listen 0.0.0.0:8001 --tls-cert cert.pem --tls-key key.pem --token-file tokens)";

// After each parallel loop, libgomp's threads spin for milliseconds, on cores that the network
// needs and against a container's quota. It reads the setting only while the program is loaded.
void RestartWithBriefSpinning(char** argv) {
  if (std::getenv("GOMP_SPINCOUNT") != nullptr || std::getenv("OMP_WAIT_POLICY") != nullptr) return;
  setenv("GOMP_SPINCOUNT", "10000", 1);
  std::error_code ignored;
  execv(std::filesystem::read_symlink("/proc/self/exe", ignored).c_str(), argv);
}

// Turns "768M", "1.5G" or "2Gi" into a number of bytes.
std::string ToBytes(std::string& text) {
  std::smatch parts;
  const std::regex size(R"(\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*)", std::regex::icase);
  double bytes = 0;
  if (std::regex_match(text, parts, size)) {
    const size_t power = std::string(" kmgt").find(CLI::detail::to_lower(parts[2]));
    bytes = std::ldexp(std::stod(parts[1]), 10 * static_cast<int>(power));
  }
  if (bytes < 1 || bytes > 0x1p56) return "'" + text + "' is not a size such as 768M or 4G";
  text = std::to_string(static_cast<int64_t>(bytes));
  return "";
}

std::string CheckAddress(const std::string& text) {
  std::smatch parts;
  const bool valid = std::regex_match(text, parts, std::regex(R"([\w.:\[\]%-]+:(\d{1,5}))")) &&
                     std::stoi(parts[1]) <= 65535;
  return valid ? "" : "'" + text + "' is not HOST:PORT, such as 127.0.0.1:8001";
}

struct Flags {
  ServerOptions server;
  std::string log_format = "text";
  std::string log_level = "info";
};

const std::map<std::string, LogLevel> kLogLevels = {{"debug", LogLevel::kDebug},
                                                    {"info", LogLevel::kInfo},
                                                    {"warning", LogLevel::kWarning},
                                                    {"error", LogLevel::kError}};

void Declare(CLI::App& app, Flags& flags) {
  const auto add = [&app](const std::string& name, auto& value, const char* type,
                          const char* help) {
    std::string variable = "CUBOID_" + name;
    for (char& c : variable) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
    return app.add_option("--" + name, value, help)
        ->envname(variable)
        ->type_name(type)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  };
  const CLI::Validator address(CheckAddress, "");
  const CLI::Validator size(ToBytes, "");
  const auto range = [](auto low, auto high) { return CLI::Range(low, high).description(""); };
  const std::map<std::string, double> units = {{"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};
  const CLI::Validator time = CLI::AsNumberWithUnit(units).description("");
  constexpr double kDay = 86'400;
  ServerOptions& server = flags.server;
  add("listen", server.listen, "HOST:PORT", "Where to serve gRPC (127.0.0.1:8001)")->check(address);
  add("metrics-listen", server.metrics_listen, "HOST:PORT", "Where to serve Prometheus (off)")
      ->check(address);
  add("model-dir", server.model_dir, "DIR", "Holds NAME.onnx or NAME/VERSION/model.onnx");
  add("threads", server.threads, "N", "Compute threads in all (the CPUs that it may use)")
      ->check(range(1, 1024));
  add("workers", server.workers, "N", "Requests computed at once; they share the threads (1)")
      ->check(range(1, 1024));
  add("memory-limit", server.memory_limit, "SIZE",
      "For the whole process (85% of the cgroup's or the machine's memory)")
      ->transform(size);
  add("max-message-size", server.max_message_size, "SIZE",
      "For one request or reply (a quarter of the memory limit, up to 2G)")
      ->transform(size);
  add("max-queue", server.max_queue, "N", "Requests that may wait (128)")->check(range(0, 100'000));
  add("isa", server.isa, "NAME", "avx512, avx2, sse4, neon or portable (the CPU's best)");
  auto* certificate = add("tls-cert", server.tls_cert, "FILE", "Certificate chain, in PEM");
  auto* key = add("tls-key", server.tls_key, "FILE", "Its private key, in PEM")->needs(certificate);
  certificate->needs(key);
  add("tls-client-ca", server.tls_client_ca, "FILE", "Require client certificates from this CA")
      ->needs(certificate);
  add("token-file", server.token_file, "FILE", "Require one of these bearer tokens, one a line");
  add("stall-timeout", server.stall_timeout, "TIME",
      "End a call whose client neither sends nor reads (30s)")
      ->transform(time)
      ->check(range(0.01, kDay));
  add("grace-period", server.grace_period, "TIME", "Time to finish work after SIGTERM (25s)")
      ->transform(time)
      ->check(range(0.0, kDay));
  add("max-connection-age", server.max_connection_age, "TIME",
      "Make clients reconnect, and so find new replicas; calls go on (off)")
      ->transform(time)
      ->check(range(0.0, kDay));
  add("log-format", flags.log_format, "NAME", "text or json (text)")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case).description(""));
  add("log-level", flags.log_level, "NAME", "debug, info, warning or error (info)")
      ->transform(CLI::IsMember(kLogLevels, CLI::ignore_case).description(""));
  app.set_version_flag("--version", "cuboid-server " CUBOID_VERSION);
  app.footer(kExamples);
}

int Main(int argc, char** argv) {
  RestartWithBriefSpinning(argv);
  CLI::App app("Serves 3-D operators and ONNX networks over gRPC.", "cuboid-server");
  Flags flags;
  Declare(app, flags);
  CLI11_PARSE(app, argc, argv);

  // Every thread inherits the mask, so that these signals arrive only where they are awaited.
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTERM);
  sigaddset(&stop, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  std::signal(SIGPIPE, SIG_IGN);

  const Logging logging(flags.log_format == "json" ? LogFormat::kJson : LogFormat::kText,
                        kLogLevels.at(flags.log_level));
  try {
    Serve(flags.server, [&stop](int64_t milliseconds) {
      const timespec timeout = {milliseconds / 1000, milliseconds % 1000 * 1'000'000};
      return sigtimedwait(&stop, nullptr, &timeout) > 0;
    });
  } catch (const std::exception& error) {
    Log(LogLevel::kError, "cannot start", {{"error", error.what()}});
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace cuboid::server

int main(int argc, char** argv) try {
  return cuboid::server::Main(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "cuboid-server: " << error.what() << '\n';
  return EXIT_FAILURE;
}
