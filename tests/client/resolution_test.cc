// A name whose address changes, as a Kubernetes Service's does. This program answers its own name
// look-ups, which is why it is apart from the other tests of the client.
#include <dlfcn.h>
#include <grpcpp/grpcpp.h>
#include <gtest/gtest.h>
#include <netdb.h>

#include <atomic>
#include <cstdlib>
#include <string_view>

#include "client/client.h"
#include "cuboid/v1/cuboid.grpc.pb.h"

namespace {

constexpr std::string_view kName = "replicas.test";
std::atomic<const char*> address_of_name = "127.0.0.1";

}  // namespace

extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* hints,
                           addrinfo** found) {
  const auto real = reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  return real(name != nullptr && name == kName ? address_of_name.load() : name, service, hints,
              found);
}

namespace cuboid::client {
namespace {

// Lists one model, named after its host.
class Replica : public v1::Inference::Service {
 public:
  Replica(const char* host, int port) : host_(host) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(StrCat(host, ":", port), grpc::InsecureServerCredentials(), &port_);
    server_ = builder.RegisterService(this).BuildAndStart();
  }

  grpc::Status ListModels(grpc::ServerContext* /*context*/,
                          const v1::ListModelsRequest* /*request*/,
                          v1::ListModelsResponse* response) override {
    response->add_models()->set_name(host_);
    return grpc::Status::OK;
  }

  int port() const { return port_; }
  void Stop() { server_->Shutdown(std::chrono::system_clock::now()); }

 private:
  const char* host_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

TEST(Resolution, ACallFollowsANameToItsNewAddress) {
  setenv("GRPC_DNS_RESOLVER", "native", 1);  // The default resolver does not call getaddrinfo.
  setenv("no_grpc_proxy", kName.data(), 1);
  Replica first("127.0.0.1", 0);
  const Replica second("127.0.0.2", first.port());
  // These retries pause for 13 s in all, and gRPC's own wait between look-ups is 30 s.
  const Client client({.server = StrCat(kName, ":", first.port()), .retries = 11});
  EXPECT_EQ(client.ListModels()[0].name, "127.0.0.1");
  address_of_name = "127.0.0.2";
  first.Stop();
  EXPECT_EQ(client.ListModels()[0].name, "127.0.0.2");
}

}  // namespace
}  // namespace cuboid::client
