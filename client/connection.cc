#include "client/connection.h"

#include <arpa/inet.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <sstream>
#include <utility>

namespace cuboid::client {
namespace {

using std::chrono::milliseconds;
using std::chrono::system_clock;

constexpr milliseconds kFirstPause{50};
constexpr milliseconds kLongestPause{2000};

struct Address {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;
};

std::vector<Address> ParseAddresses(std::string list) {
  std::replace(list.begin(), list.end(), ',', ' ');
  std::istringstream words(list);
  std::vector<Address> addresses;
  for (std::string word; words >> word;) {
    const size_t colon = word.rfind(':');
    Address address{word.substr(0, colon)};
    const char* end = word.data() + word.size();
    Require(colon != std::string::npos && colon > 0 && word.find('/') == std::string::npos &&
                std::from_chars(word.data() + colon + 1, end, address.port).ptr == end &&
                address.port > 0 && address.port < 65536,
            "the server address '", word, "' is not HOST:PORT, such as 127.0.0.1:8001");
    addresses.push_back(std::move(address));
  }
  Require(!addresses.empty(), "the server address is empty; give HOST:PORT");
  return addresses;
}

// gRPC takes a list only as numeric addresses of one family, so IPv4 ones are mapped into IPv6.
std::string NumericTarget(const std::vector<Address>& addresses) {
  std::string target;
  for (const auto& [host, port] : addresses) {
    const std::string name = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
    const addrinfo hints{
        .ai_flags = AI_V4MAPPED | AI_ALL, .ai_family = AF_INET6, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &found); error != 0) {
      Fail(StatusCode::kUnavailable, "cannot find the host '", host, "': ", gai_strerror(error));
    }
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
    for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
      std::array<char, INET6_ADDRSTRLEN> text{};
      inet_ntop(AF_INET6, &reinterpret_cast<const sockaddr_in6*>(entry->ai_addr)->sin6_addr,
                text.data(), text.size());
      target += StrCat(target.empty() ? "ipv6:[" : ",[", text.data(), "]:", port);
    }
  }
  return target;
}

bool IsLoopback(const Address& address) {
  return address.host == "localhost" || address.host == "[::1]" || address.host.starts_with("127.");
}

std::string ReadPem(const std::string& path) {
  if (path.empty()) return "";
  const std::ifstream file(path);
  Require(file.is_open(), "cannot read ", path);
  std::string text = StrCat(file.rdbuf());
  Require(text.find("-----BEGIN ") != std::string::npos, path, " is not a PEM file");
  return text;
}

std::shared_ptr<grpc::ChannelCredentials> Credentials(const ClientOptions& options) {
  Require(options.tls_cert.empty() == options.tls_key.empty(),
          "mutual TLS needs both a certificate and its key");
  if (!options.tls && options.tls_ca.empty() && options.tls_cert.empty() &&
      options.tls_server_name.empty()) {
    return grpc::InsecureChannelCredentials();
  }
  return grpc::SslCredentials({.pem_root_certs = ReadPem(options.tls_ca),
                               .pem_private_key = ReadPem(options.tls_key),
                               .pem_cert_chain = ReadPem(options.tls_cert)});
}

// A server that is shutting down cancels the calls that outlast its grace period.
bool ServerWentAway(const grpc::Status& status) {
  return status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::CANCELLED;
}

// gRPC reconnects promptly only while some thread waits on the channel, so this does not sleep.
void Pause(grpc::Channel& channel, milliseconds length, const std::stop_token& stop) {
  constexpr milliseconds kSlice{25};
  const auto end = system_clock::now() + length;
  while (!stop.stop_requested() && system_clock::now() < end) {
    channel.WaitForStateChange(channel.GetState(true), system_clock::now() + kSlice);
  }
}

}  // namespace

Connection::Connection(ClientOptions options) : options_(std::move(options)) {
  Require(std::all_of(options_.token.begin(), options_.token.end(),
                      [](char c) { return c >= ' ' && c <= '~'; }),
          "a token may hold only printable ASCII");
  const std::vector<Address> addresses = ParseAddresses(options_.server);
  const std::string first = StrCat(addresses[0].host, ":", addresses[0].port);

  grpc::ChannelArguments arguments;
  // Watching health takes a draining server out of the rotation while its port is still open.
  arguments.SetServiceConfigJSON(R"({"loadBalancingConfig": [{"round_robin": {}}],
                                     "healthCheckConfig": {"serviceName": ""}})");
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY,
                      options_.tls_server_name.empty() ? first : options_.tls_server_name);
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Call() starts over by itself, so gRPC need not keep copies of what was sent.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  // Notices a machine that vanished without closing its connections.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (addresses.size() > 1 || IsLoopback(addresses[0])) {
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  channel_ =
      grpc::CreateCustomChannel(addresses.size() > 1 ? NumericTarget(addresses) : "dns:///" + first,
                                Credentials(options_), arguments);
}

void Connection::Call(const CallOptions& options,
                      const std::function<grpc::Status(grpc::ClientContext&)>& attempt) const {
  constexpr milliseconds kForever = std::chrono::years(100);
  const auto deadline = options.timeout && *options.timeout < kForever
                            ? system_clock::now() + *options.timeout
                            : system_clock::time_point::max();
  milliseconds pause = kFirstPause;
  for (int retries = 0;; ++retries) {
    grpc::ClientContext context;
    context.set_deadline(deadline);
    if (!options_.token.empty()) context.AddMetadata("authorization", "Bearer " + options_.token);
    const std::stop_callback cancel(options.stop, [&] { context.TryCancel(); });

    const grpc::Status status = attempt(context);
    if (status.ok()) return;
    if (options.stop.stop_requested()) Fail(StatusCode::kCancelled, "the call was cancelled");
    const auto code = static_cast<StatusCode>(status.error_code());
    if (!ServerWentAway(status)) throw Error(code, status.error_message());
    if (retries >= options_.retries || system_clock::now() + pause >= deadline) {
      Fail(code, "no answer from the server at ", options_.server, ": ", status.error_message());
    }
    Pause(*channel_, pause, options.stop);
    pause = std::min(2 * pause, kLongestPause);
  }
}

}  // namespace cuboid::client
