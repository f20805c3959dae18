#include "client/address.h"
#include "client/cli/commands.h"
#include "client/formats/file.h"

namespace cuboid::client {
namespace {

void CheckUsage(const JobOptions& job, const std::string& input) {
  const Parameters parsed(job.parameters);
  for (const auto& [key, value] : parsed.values()) {
    Require(!HasExtension(value, ".npy") && !HasExtension(value, ".nii") &&
                !HasExtension(value, ".nii.gz"),
            "a file is an input, not a parameter: write --input ", key, "=", value);
  }
  for (const std::string& named : job.inputs) {
    IsNiftiName(SplitAssignment(named, "--input NAME=FILE").second);
  }
  if (!input.empty()) IsNiftiName(input);
}

}  // namespace

void CheckUsage(const ClientOptions& client) {
  ParseAddresses(client.server);
  Require(client.tls_cert.empty() == client.tls_key.empty(),
          "mutual TLS needs both --tls-cert and --tls-key");
}

void CheckUsage(const RunCommand& command) {
  CheckUsage(command.job, command.input);
  for (const std::string& output : command.outputs) IsNiftiName(output);
  Require(command.preview.empty() || HasExtension(command.preview, ".png"),
          "--preview needs a name that ends in .png");
}

void CheckUsage(const LoadCommand& command) {
  CheckUsage(command.job, command.input);
  ParseShapes(command.shapes);
}

}  // namespace cuboid::client
