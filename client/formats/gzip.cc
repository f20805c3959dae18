#include "client/formats/gzip.h"

#include <isa-l/igzip_lib.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

// ISA-L counts in 32 bits, so large files go through it in blocks.
constexpr int64_t kBlockBytes = int64_t{1} << 20;
constexpr std::string_view kTruncated = "it is truncated; copy or download it again";

}  // namespace

GzipReader::GzipReader(std::shared_ptr<Storage> file) : file_(std::move(file)) {
  if (!AtGzipMember()) return;
  state_ = std::make_unique<inflate_state>();
  isal_inflate_init(state_.get());
  state_->crc_flag = ISAL_GZIP;
}

GzipReader::~GzipReader() = default;

void GzipReader::Read(void* data, int64_t bytes) {
  Require(ReadSome(static_cast<std::byte*>(data), bytes) == bytes, kTruncated);
}

void GzipReader::SkipTo(int64_t offset) {
  std::vector<std::byte> skipped(kBlockBytes);
  while (contents_offset_ < offset) {
    Read(skipped.data(), std::min(kBlockBytes, offset - contents_offset_));
  }
}

void GzipReader::ReadToEnd() {
  std::vector<std::byte> rest(kBlockBytes);
  while (ReadSome(rest.data(), kBlockBytes) > 0) continue;
}

int64_t GzipReader::ReadSome(std::byte* data, int64_t bytes) {
  if (compressed()) {
    bytes = Inflate(data, bytes);
  } else {
    bytes = std::min(bytes, std::ssize(file_->bytes()) - file_offset_);
    std::memcpy(data, file_->bytes().data() + file_offset_, bytes);
    file_offset_ += bytes;
  }
  contents_offset_ += bytes;
  return bytes;
}

int64_t GzipReader::Inflate(std::byte* data, int64_t bytes) {
  inflate_state& state = *state_;
  int64_t done = 0;
  while (done < bytes) {
    // Files from bgzip, or joined with cat, have several members. Like gzip, ignore other bytes.
    if (state.block_state == ISAL_BLOCK_FINISH) {
      if (!AtGzipMember()) break;
      isal_inflate_reset(&state);
    }
    const int64_t offered = std::min(kBlockBytes, std::ssize(file_->bytes()) - file_offset_);
    const int64_t room = std::min(kBlockBytes, bytes - done);
    state.next_in = reinterpret_cast<uint8_t*>(file_->bytes().data() + file_offset_);
    state.avail_in = offered;
    state.next_out = reinterpret_cast<uint8_t*>(data + done);
    state.avail_out = room;
    Require(isal_inflate(&state) == ISAL_DECOMP_OK,
            "its gzip data is damaged; copy or download it again");
    const int64_t taken = offered - state.avail_in;
    const int64_t given = room - state.avail_out;
    Require(taken > 0 || given > 0 || state.block_state == ISAL_BLOCK_FINISH, kTruncated);
    file_offset_ += taken;
    file_->Passed(taken);
    done += given;
  }
  return done;
}

bool GzipReader::AtGzipMember() const {
  const std::span<const std::byte> rest = file_->bytes().subspan(file_offset_);
  return rest.size() >= 2 && rest[0] == std::byte{0x1f} && rest[1] == std::byte{0x8b};
}

void AppendGzipped(PendingFile& file, Storage& contents) {
  const auto stream = std::make_unique<isal_zstream>();
  std::vector<uint8_t> tables(ISAL_DEF_LVL1_DEFAULT);
  isal_deflate_init(stream.get());
  stream->gzip_flag = IGZIP_GZIP;
  stream->level = 1;
  stream->level_buf = tables.data();
  stream->level_buf_size = tables.size();

  std::string block(kBlockBytes, '\0');
  std::span<std::byte> rest = contents.bytes();
  while (stream->internal_state.state != ZSTATE_END) {
    const int64_t offered = std::min(kBlockBytes, std::ssize(rest));
    stream->next_in = reinterpret_cast<uint8_t*>(rest.data());
    stream->avail_in = offered;
    stream->end_of_stream = offered == std::ssize(rest) ? 1 : 0;
    stream->next_out = reinterpret_cast<uint8_t*>(block.data());
    stream->avail_out = kBlockBytes;
    if (isal_deflate(stream.get()) != COMP_OK) {
      Fail(StatusCode::kInternal, "cannot compress ", file.path());
    }
    const int64_t taken = offered - stream->avail_in;
    rest = rest.subspan(taken);
    contents.Passed(taken);
    file.Append({block.data(), block.size() - stream->avail_out});
  }
}

}  // namespace cuboid::client
