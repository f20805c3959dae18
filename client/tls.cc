#include "client/tls.h"

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <fstream>
#include <string>

namespace cuboid::client {
namespace {

std::string ReadPem(const std::string& path) {
  if (path.empty()) return "";
  const std::ifstream file(path);
  Require(file.is_open(), "cannot read ", path);
  std::string text = StrCat(file.rdbuf());
  Require(text.find("-----BEGIN ") != std::string::npos, path, " is not a PEM file");
  return text;
}

// Null if the text holds no such object.
template <typename T>
auto Parse(const std::string& pem, T* (*read)(BIO*, T**, pem_password_cb*, void*),
           void (*release)(T*)) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> source(BIO_new_mem_buf(pem.c_str(), -1),
                                                         BIO_free);
  // Without this, OpenSSL would ask for a password on the terminal.
  const auto no_password = [](char*, int, int, void*) { return -1; };
  return std::unique_ptr<T, void (*)(T*)>(read(source.get(), nullptr, no_password, nullptr),
                                          release);
}

auto Certificate(const std::string& path, const std::string& pem) {
  auto certificate = Parse(pem, PEM_read_bio_X509_AUX, X509_free);
  Require(certificate != nullptr, path, " holds no certificate");
  return certificate;
}

}  // namespace

bool UsesTls(const ClientOptions& options) {
  return options.tls || !options.tls_ca.empty() || !options.tls_cert.empty() ||
         !options.tls_server_name.empty();
}

std::shared_ptr<grpc::ChannelCredentials> Credentials(const ClientOptions& options) {
  Require(options.tls_cert.empty() == options.tls_key.empty(),
          "mutual TLS needs both a certificate and its key");
  if (!UsesTls(options)) return grpc::InsecureChannelCredentials();
  const grpc::SslCredentialsOptions pems = {.pem_root_certs = ReadPem(options.tls_ca),
                                            .pem_private_key = ReadPem(options.tls_key),
                                            .pem_cert_chain = ReadPem(options.tls_cert)};
  if (!options.tls_ca.empty()) Certificate(options.tls_ca, pems.pem_root_certs);
  if (!options.tls_cert.empty()) {
    const auto certificate = Certificate(options.tls_cert, pems.pem_cert_chain);
    const auto key = Parse(pems.pem_private_key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
    Require(key != nullptr, options.tls_key, " holds no private key, or only an encrypted one");
    Require(X509_check_private_key(certificate.get(), key.get()) == 1, options.tls_key,
            " is not the key of the certificate ", options.tls_cert);
  }
  return grpc::SslCredentials(pems);
}

}  // namespace cuboid::client
