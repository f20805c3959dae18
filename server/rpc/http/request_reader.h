// Turns the body of a REST inference request into the ModelInferRequest that it stands for, in
// short steps: it inflates, splits the JSON, and converts the elements that are text.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/rpc/codec/inflater.h"
#include "server/rpc/http/endpoints.h"
#include "server/rpc/http/heads.h"
#include "server/rpc/http/json_elements.h"
#include "server/rpc/http/json_splitter.h"

namespace cuboid::server {

// Which outputs the client wants as binary data behind the JSON.
struct BinaryOutputs {
  bool Has(const std::string& output) const {
    const auto found = by_name.find(output);
    return found == by_name.end() ? others : found->second;
  }

  std::map<std::string, bool> by_name;
  bool others = false;
};

// Throws INVALID_ARGUMENT, or RESOURCE_EXHAUSTED beyond `max_bytes`.
class RequestReader {
 public:
  // A job counts only its message. So binary inputs stay in the body if it has no more JSON than
  // this, and are otherwise copied out of it.
  static constexpr int64_t kLittleJsonBytes = 4096;

  RequestReader(Endpoint endpoint, const RequestHead& head, Rope body, int64_t max_bytes);

  // Returns whether the message is complete.
  bool Step();

  // Of the body, as far as it has been inflated.
  int64_t body_bytes() const { return inflater_ ? inflater_->inflated_bytes() : body_.size(); }
  // All that it will hold after the next step.
  int64_t memory_bytes() const;

  // Once it is complete. The first lets go of whatever the message does not need.
  Rope TakeMessage();
  const BinaryOutputs& binary_outputs() const { return binary_outputs_; }

 private:
  // An input that is still to be converted from text, or else copied.
  struct Pending {
    size_t part;
    std::optional<ElementReader> text;
    RopeBuilder copy{};
  };

  void ReadEnvelope();
  void AddContents(const std::string& name, const TensorSpec* spec, const Json& input);
  bool Convert(Pending& input);

  const Endpoint endpoint_;
  const std::optional<int64_t> json_bytes_;
  const int64_t max_bytes_;
  Rope body_;
  std::unique_ptr<Inflater> inflater_;
  std::optional<JsonSplitter> splitter_;
  int64_t binary_position_ = 0;
  // Of the message. It is empty until the JSON has been split.
  std::vector<Rope> parts_;
  std::deque<Pending> pending_;
  int64_t tensor_bytes_ = 0;
  int64_t converted_bytes_ = 0;
  BinaryOutputs binary_outputs_;
};

}  // namespace cuboid::server
