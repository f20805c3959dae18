#include "client/cli/private_server.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string_view>
#include <thread>
#include <vector>

#include "client/address.h"
#include "client/cli/terminal.h"
#include "client/formats/file.h"
#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

namespace fs = std::filesystem;

// Settings meant for a shared server, such as its ports and its token, must not reach this one.
std::vector<char*> ServerEnvironment() {
  std::vector<char*> kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with("CUBOID_") || text.starts_with("CUBOID_THREADS=") ||
        text.starts_with("CUBOID_MEMORY_LIMIT=") || text.starts_with("CUBOID_ISA=")) {
      kept.push_back(*entry);
    }
  }
  kept.push_back(nullptr);
  return kept;
}

pid_t Spawn(std::vector<std::string> words, int input, int output) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  pid_t process = -1;
  const int error = posix_spawn(&process, arguments[0], &actions, nullptr, arguments.data(),
                                ServerEnvironment().data());
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) FailOnFile("start", words[0]);
  return process;
}

// Makes a version's folder of links. Any of the file's neighbours may hold its weights, but a
// pipeline.json would be served in its place.
void LinkOnnxFile(const fs::path& file, const fs::path& version) {
  fs::create_directories(version);
  fs::create_symlink(fs::canonical(file), version / "model.onnx");
  std::error_code unlisted;
  for (const fs::directory_entry& neighbour :
       fs::directory_iterator(fs::absolute(file).parent_path(), unlisted)) {
    const fs::path name = neighbour.path().filename();
    if (name != "model.onnx" && name != "pipeline.json")
      fs::create_symlink(neighbour, version / name);
  }
}

std::string PathOfDescriptor(int descriptor) { return StrCat("/proc/self/fd/", descriptor); }

std::string LastLine(const std::string& path) {
  std::ifstream file(path);
  std::string last;
  for (std::string line; std::getline(file, line);) {
    if (!line.empty()) last = line;
  }
  return last;
}

}  // namespace

bool IsModelPath(const std::string& name) {
  return HasExtension(name, ".onnx") || name.find('/') != std::string::npos;
}

PrivateServer::PrivateServer(const std::string& model_path) {
  try {
    Start(model_path);
  } catch (...) {
    Stop();
    throw;
  }
}

PrivateServer::~PrivateServer() { Stop(); }

// A socket's path holds only 107 bytes, and $TMPDIR may be longer. The server inherits the folder's
// descriptor, so this short path works in both processes.
std::string PrivateServer::address() const {
  return "unix:" + PathOfDescriptor(folder_descriptor_) + "/socket";
}

void PrivateServer::Start(const std::string& model_path) {
  if (access(model_path.c_str(), R_OK) != 0) FailOnFile("read", model_path);
  const bool is_folder = fs::is_directory(model_path);
  Require(is_folder ? fs::exists(fs::path(model_path) / "pipeline.json")
                    : HasExtension(model_path, ".onnx"),
          model_path, " is neither a .onnx file nor a folder with a pipeline.json");

  std::string folder = fs::temp_directory_path() / "cuboid-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) FailOnFile("create", folder);
  folder_ = folder;
  const fs::path models = folder_ / "models";
  fs::create_directory(models);
  if (is_folder) {
    fs::create_symlink(fs::canonical(model_path), models / kModelName);
  } else {
    LinkOnnxFile(model_path, models / kModelName / "1");
  }

  folder_descriptor_ = open(folder.c_str(), O_PATH | O_DIRECTORY);
  log_descriptor_ = memfd_create("cuboid-server.log", MFD_CLOEXEC);
  std::array<int, 2> ends{};
  if (folder_descriptor_ < 0 || log_descriptor_ < 0 || pipe2(ends.data(), O_CLOEXEC) != 0) {
    FailOnFile("start a server in", folder);
  }
  stdin_descriptor_ = ends[1];
  const fs::path program = fs::read_symlink("/proc/self/exe").replace_filename("cuboid-server");
  // The stall timeout is long so that Ctrl-Z, or a slow disk, does not end the call.
  process_ = Spawn({program, "--listen", address(), "--model-dir", models, "--stop-on-stdin-close",
                    "--grace-period", "0", "--stall-timeout", "24h", "--log-level", "error"},
                   ends[0], log_descriptor_);
  close(ends[0]);

  const Address socket = ParseAddresses(address())[0];
  while (!IsListening(socket)) {
    if (Interruption().stop_requested()) Fail(StatusCode::kCancelled, "interrupted");
    RequireRunning();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void PrivateServer::RequireRunning() {
  int status = 0;
  if (waitpid(process_, &status, WNOHANG) == 0) return;
  process_ = -1;
  if (WIFSIGNALED(status)) {
    Fail(StatusCode::kInternal,
         "the private server was ended by a signal: ", strsignal(WTERMSIG(status)));
  }
  Fail(StatusCode::kInternal,
       "the private server stopped: ", LastLine(PathOfDescriptor(log_descriptor_)));
}

void PrivateServer::RemoveFolder() {
  std::error_code ignored;
  if (!folder_.empty()) fs::remove_all(folder_, ignored);  // Removes links, not what they lead to.
  folder_.clear();
}

void PrivateServer::Stop() {
  if (process_ > 0) {
    kill(process_, SIGKILL);  // It has nothing to save, and no other caller.
    waitpid(process_, nullptr, 0);
  }
  for (const int descriptor : {folder_descriptor_, log_descriptor_, stdin_descriptor_}) {
    if (descriptor >= 0) close(descriptor);
  }
  RemoveFolder();
}

}  // namespace cuboid::client
