// Mapped files, and output files that appear whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kernels/base/memory.h"

namespace cuboid::client {

// Throws with `action`, `path` and what errno says.
[[noreturn]] void FailOnFile(std::string_view action, const std::string& path);

// Ignores letter case. `extension` is in lower case.
bool HasExtension(std::string path, std::string_view extension);

// The bytes behind an array: plain memory, or a mapped file.
class Storage {
 public:
  explicit Storage(int64_t size) : buffer_(size), bytes_(buffer_.data(), size) {}
  Storage(int descriptor, int64_t size, bool writable, const std::string& path);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  std::span<std::byte> bytes() const { return bytes_; }

  // Notes that whole pages were read or written. Every so often they are handed back to the page
  // cache, so that a pass over a file keeps little of it resident.
  void Passed(int64_t bytes);

 private:
  Buffer buffer_;
  std::span<std::byte> bytes_;
  bool mapped_ = false;
  int64_t passed_ = 0;
};

std::shared_ptr<Storage> MapForReading(const std::string& path);

// Written under a temporary name beside its destination, and removed unless committed.
class PendingFile {
 public:
  explicit PendingFile(std::string path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  const std::string& path() const { return path_; }
  void Append(std::string_view bytes);
  // Empties the file and maps `size` bytes of it. They are reserved, so a full disk fails here.
  std::shared_ptr<Storage> Map(int64_t size);
  void Commit();

  // For a process that is about to end without unwinding.
  static void RemoveAll();

 private:
  std::string path_;
  std::string destination_;  // `path_`, with symbolic links followed.
  std::string temporary_;
  int descriptor_ = -1;
};

}  // namespace cuboid::client
