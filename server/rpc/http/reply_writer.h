// Turns a ModelInferResponse into a REST reply. Binary outputs leave from where they were computed.
// Text and compressed bytes are made a small piece at a time, as the client takes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/base/data_type.h"
#include "server/rpc/http/deflater.h"
#include "server/rpc/http/heads.h"
#include "server/rpc/http/request_reader.h"

namespace cuboid::server {

class ReplyWriter {
 public:
  ReplyWriter(const Rope& response, const BinaryOutputs& binary, Coding coding);

  // Whether all of it takes no longer than a step or two.
  bool is_quick() const { return is_quick_; }
  // Works a little, and returns whether a piece is ready.
  bool Step();

  // These three are for when one is.
  ReplyHead head() const;
  Rope TakePiece();
  bool has_ended() const { return index_ == segments_.size(); }

 private:
  struct Segment {
    Rope bytes;
    // If the bytes are elements that leave as text.
    std::optional<DataType> type;
  };

  // The next few kilobytes of the segments before `end`.
  std::string Render(size_t end);

  const Coding coding_;
  std::optional<Deflater> deflater_;
  // The JSON, and then the binary outputs.
  std::vector<Segment> segments_;
  size_t json_segments_ = 0;
  bool is_quick_ = false;
  bool leaves_as_it_is_ = true;
  // The head gives the JSON's length if binary outputs follow, so text is then rendered twice.
  bool is_measuring_ = false;
  int64_t json_bytes_ = 0;
  size_t index_ = 0;
  int64_t offset_ = 0;
  std::string piece_;
};

}  // namespace cuboid::server
