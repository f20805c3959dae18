#include "server/rpc/http/reply_writer.h"

#include <algorithm>
#include <utility>

#include "inference/grpc_service.pb.h"
#include "server/rpc/http/message_json.h"

namespace cuboid::server {
namespace {

constexpr int64_t kReplyPieceBytes = int64_t{24} << 10;
constexpr int64_t kRenderedBytes = int64_t{4} << 10;
constexpr int64_t kRenderedElements = 128;
constexpr int64_t kQuickReplyBytes = int64_t{8} << 10;

// An object that is not empty, ready for one more member.
std::string LeftOpen(const Json& object) {
  std::string text = object.dump();
  text.back() = ',';
  return text;
}

}  // namespace

ReplyWriter::ReplyWriter(const Rope& response, const BinaryOutputs& binary, Coding coding)
    : coding_(coding) {
  inference::ModelInferResponse envelope;
  std::vector<Rope> contents;
  MessageSplitter().Split(response, envelope, [&](int field, const Rope& value) {
    if (field != inference::ModelInferResponse::kRawOutputContentsFieldNumber) return false;
    contents.push_back(value);
    return true;
  });
  Json json = ToJson(envelope);
  Json outputs = std::move(json["outputs"]);
  json.erase("outputs");
  json.erase("raw_output_contents");
  if (envelope.id().empty()) json.erase("id");

  std::string text = LeftOpen(json) + "\"outputs\":[";
  std::vector<Segment> behind;
  for (int i = 0; i < envelope.outputs_size(); ++i) {
    if (i > 0) text += ',';
    Json& output = outputs[i];
    if (binary.Has(envelope.outputs(i).name())) {
      output["parameters"]["binary_data_size"] = contents[i].size();
      text += output.dump();
      behind.push_back({contents[i]});
      continue;
    }
    if (output["parameters"].empty()) output.erase("parameters");
    segments_.push_back({RopeOf(text + LeftOpen(output) + "\"data\":[")});
    segments_.push_back({contents[i], DataTypeFromName(envelope.outputs(i).datatype())});
    text = "]}";
  }
  const bool has_elements_as_text = !segments_.empty();
  segments_.push_back({RopeOf(text + (behind.empty() ? "]}\n" : "]}"))});
  json_segments_ = segments_.size();
  segments_.insert(segments_.end(), behind.begin(), behind.end());

  is_measuring_ = has_elements_as_text && !behind.empty();
  if (!has_elements_as_text) json_bytes_ = segments_.front().bytes.size();
  if (coding != Coding::kNone) deflater_.emplace(coding);
  leaves_as_it_is_ = !has_elements_as_text && !deflater_;
  is_quick_ = leaves_as_it_is_ || response.size() <= kQuickReplyBytes;
}

bool ReplyWriter::Step() {
  if (leaves_as_it_is_) {
    index_ = segments_.size();
    return true;
  }
  if (is_measuring_) {
    json_bytes_ += std::ssize(Render(json_segments_));
    is_measuring_ = index_ < json_segments_;
    if (!is_measuring_) index_ = 0;
    return false;
  }
  const std::string plain = Render(segments_.size());
  if (deflater_) {
    deflater_->Add(plain, has_ended(), piece_);
  } else {
    piece_ += plain;
  }
  return has_ended() || std::ssize(piece_) >= kReplyPieceBytes;
}

std::string ReplyWriter::Render(size_t end) {
  std::string text;
  while (index_ < end && std::ssize(text) < kRenderedBytes) {
    const auto& [bytes, type] = segments_[index_];
    if (offset_ == bytes.size()) {
      ++index_;
      offset_ = 0;
      continue;
    }
    // An output's elements lie together.
    const std::string_view piece =
        TextAt(bytes, offset_, type ? kRenderedElements * SizeOf(*type) : kRenderedBytes);
    if (type) {
      const size_t comma = text.size();
      AppendElements(*type, std::as_bytes(std::span(piece)), text);
      if (offset_ == 0) text.erase(comma, 1);
    } else {
      text += piece;
    }
    offset_ += std::ssize(piece);
  }
  return text;
}

ReplyHead ReplyWriter::head() const {
  ReplyHead head;
  if (json_segments_ < segments_.size()) {
    head.fields = {{"Content-Type", "application/octet-stream"},
                   {"Inference-Header-Content-Length", std::to_string(json_bytes_)}};
  }
  if (deflater_) {
    head.fields.emplace_back("Content-Encoding", coding_ == Coding::kGzip ? "gzip" : "deflate");
  }
  return head;
}

Rope ReplyWriter::TakePiece() {
  if (!leaves_as_it_is_) return RopeOf(std::exchange(piece_, {}));
  std::vector<Rope> all(segments_.size());
  std::ranges::transform(segments_, all.begin(), &Segment::bytes);
  return Joined(std::move(all));
}

}  // namespace cuboid::server
