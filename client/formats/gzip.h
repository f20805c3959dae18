// Reads and writes gzip with ISA-L, which is several times as fast as zlib.
#pragma once

#include <cstdint>
#include <memory>

#include "client/formats/file.h"

struct inflate_state;

namespace cuboid::client {

// A file's contents from first byte to last, inflated if the file is gzipped.
class GzipReader {
 public:
  explicit GzipReader(std::shared_ptr<Storage> file);
  ~GzipReader();

  bool compressed() const { return state_ != nullptr; }

  // These throw if the contents end too soon or are damaged.
  void Read(void* data, int64_t bytes);
  void SkipTo(int64_t offset);
  // Checks the checksum, which comes last.
  void ReadToEnd();

 private:
  // Gives fewer bytes than asked for only at the end of the contents.
  int64_t ReadSome(std::byte* data, int64_t bytes);
  int64_t Inflate(std::byte* data, int64_t bytes);
  bool AtGzipMember() const;

  std::shared_ptr<Storage> file_;
  std::unique_ptr<inflate_state> state_;
  int64_t file_offset_ = 0;
  int64_t contents_offset_ = 0;
};

void AppendGzipped(PendingFile& file, Storage& contents);

}  // namespace cuboid::client
