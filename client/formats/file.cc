#include "client/formats/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <filesystem>
#include <mutex>
#include <random>
#include <set>
#include <system_error>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

constexpr int64_t kResidentBytes = int64_t{32} << 20;

struct Temporaries {
  std::mutex mutex;
  std::set<std::string> paths;
};

Temporaries& AllTemporaries() {
  static Temporaries temporaries;
  return temporaries;
}

}  // namespace

void FailOnFile(std::string_view action, const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  Fail(StatusCode::kFailedPrecondition, "cannot ", action, " ", path, ": ", cause);
}

bool HasExtension(std::string path, std::string_view extension) {
  std::transform(path.begin(), path.end(), path.begin(),
                 [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return path.ends_with(extension);
}

Storage::Storage(int descriptor, int64_t size, bool writable, const std::string& path)
    : mapped_(true) {
  void* data =
      mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) FailOnFile("map", path);
  bytes_ = {static_cast<std::byte*>(data), static_cast<size_t>(size)};
}

Storage::~Storage() {
  if (mapped_) munmap(bytes_.data(), bytes_.size());
}

void Storage::Passed(int64_t bytes) {
  passed_ += bytes;
  if (!mapped_ || passed_ < kResidentBytes) return;
  passed_ = 0;
  madvise(bytes_.data(), bytes_.size(), MADV_DONTNEED);
}

std::shared_ptr<Storage> MapForReading(const std::string& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) FailOnFile("read", path);
  Require(S_ISREG(status.st_mode), path, " is not a regular file");
  Require(status.st_size > 0, path, " is empty; copy or save it again");
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) FailOnFile("read", path);
  return std::make_shared<Storage>(fileno(file.get()), status.st_size, false, path);
}

PendingFile::PendingFile(std::string path) : path_(std::move(path)) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path destination = fs::weakly_canonical(path_, error);
  errno = error.value();
  if (error) FailOnFile("write", path_);
  Require(!fs::exists(destination, error) || fs::is_regular_file(destination, error),
          "cannot write ", path_, ": it is not a regular file");
  destination_ = destination;
  temporary_ = destination.parent_path() / StrCat(".cuboid-", std::random_device()(), ".part");

  const std::scoped_lock lock(AllTemporaries().mutex);
  descriptor_ = open(temporary_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) FailOnFile("write", path_);
  AllTemporaries().paths.insert(temporary_);
  // A private file stays private when it is replaced.
  if (struct stat old = {}; stat(destination_.c_str(), &old) == 0) {
    fchmod(descriptor_, old.st_mode & 0777);
  }
}

PendingFile::~PendingFile() {
  if (descriptor_ >= 0) close(descriptor_);
  const std::scoped_lock lock(AllTemporaries().mutex);
  if (AllTemporaries().paths.erase(temporary_) > 0) unlink(temporary_.c_str());
}

void PendingFile::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0) FailOnFile("write", path_);
    bytes.remove_prefix(written);
  }
}

std::shared_ptr<Storage> PendingFile::Map(int64_t size) {
  if (ftruncate(descriptor_, 0) != 0) FailOnFile("write", path_);
  errno = posix_fallocate(descriptor_, 0, size);
  if (errno != 0) FailOnFile(StrCat("reserve ", size, " bytes for"), path_);
  return std::make_shared<Storage>(descriptor_, size, true, path_);
}

void PendingFile::Commit() {
  if (close(std::exchange(descriptor_, -1)) != 0) FailOnFile("write", path_);
  const std::scoped_lock lock(AllTemporaries().mutex);
  if (rename(temporary_.c_str(), destination_.c_str()) != 0) FailOnFile("write", path_);
  AllTemporaries().paths.erase(temporary_);
}

void PendingFile::RemoveAll() {
  const std::scoped_lock lock(AllTemporaries().mutex);
  for (const std::string& path : AllTemporaries().paths) unlink(path.c_str());
}

}  // namespace cuboid::client
