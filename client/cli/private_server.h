// A cuboid-server that serves one model file to this process alone.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>

namespace cuboid::client {

// Whether NAME on the command line is an ONNX file or a pipeline's folder, not a server's model.
bool IsModelPath(const std::string& name);

// The server listens on a Unix socket in a folder that only this user can enter. It stops when its
// standard input closes, which the kernel sees to however this process ends.
class PrivateServer {
 public:
  // The name under which the model is served.
  static constexpr const char* kModelName = "model";

  // Returns once the server listens.
  explicit PrivateServer(const std::string& model_path);
  PrivateServer(const PrivateServer&) = delete;
  PrivateServer& operator=(const PrivateServer&) = delete;
  ~PrivateServer();

  // For ClientOptions::server.
  std::string address() const;

  // Call once the model is loaded and the client is connected. Nothing is then left on disk, even
  // if this process is killed.
  void RemoveFolder();

  // Throws, with the cause, if the server has ended.
  void RequireRunning();

 private:
  void Start(const std::string& model_path);
  void Stop();

  std::filesystem::path folder_;
  int folder_descriptor_ = -1;
  int log_descriptor_ = -1;
  int stdin_descriptor_ = -1;
  pid_t process_ = -1;
};

}  // namespace cuboid::client
