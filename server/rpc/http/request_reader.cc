#include "server/rpc/http/request_reader.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "inference/grpc_service.pb.h"
#include "server/rpc/codec/request.h"
#include "server/schedule/error_text.h"

namespace cuboid::server {
namespace {

using JsonType = Json::value_t;
using ParameterMap = google::protobuf::Map<std::string, inference::InferParameter>;

constexpr int64_t kMaxShapeTextBytes = 1024;

std::string StringMember(const Json& object, const char* key, std::string_view owner) {
  const Json* const member = Member(object, key, JsonType::string, owner);
  return member == nullptr ? "" : member->get<std::string>();
}

// An empty one of the type stands for a member that is missing.
const Json& MemberOrEmpty(const Json& object, const char* key, JsonType type,
                          std::string_view owner) {
  static const Json kEmptyArray = Json::array();
  static const Json kEmptyObject = Json::object();
  const Json* const member = Member(object, key, type, owner);
  return member != nullptr ? *member : type == JsonType::array ? kEmptyArray : kEmptyObject;
}

// Returns them too.
const Json& CopyParameters(const Json& object, std::string_view owner, ParameterMap& target) {
  const Json& parameters = MemberOrEmpty(object, "parameters", JsonType::object, owner);
  for (auto each = parameters.begin(); each != parameters.end(); ++each) {
    const Json& value = *each;
    if (value.is_null()) continue;
    inference::InferParameter& parameter = target[each.key()];
    if (value.is_boolean()) {
      parameter.set_bool_param(value.get<bool>());
    } else if (value.is_number_float()) {
      parameter.set_double_param(value.get<double>());
    } else if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) {
      parameter.set_uint64_param(value.get<uint64_t>());
    } else if (value.is_number()) {
      parameter.set_int64_param(value.get<int64_t>());
    } else {
      // Models read a list from its text.
      parameter.set_string_param(value.is_string() ? value.get<std::string>() : value.dump());
    }
  }
  return parameters;
}

Shape ReadShape(const Rope* text, std::string_view owner) {
  const Json sizes = text != nullptr && text->size() <= kMaxShapeTextBytes
                         ? Json::parse(TextOf(*text), nullptr, /*allow_exceptions=*/false)
                         : Json();
  const auto is_size = [](const Json& size) {
    return size.is_number_unsigned() && std::in_range<int64_t>(size.get<uint64_t>());
  };
  Require(sizes.is_array() && std::all_of(sizes.begin(), sizes.end(), is_size), owner,
          " needs a 'shape': a short array of whole numbers, none of them negative");
  return sizes.get<Shape>();
}

// What comes before an input's elements in the message.
Rope ContentsPrefix(int64_t bytes) {
  using google::protobuf::io::CodedOutputStream;
  constexpr int kTag = inference::ModelInferRequest::kRawInputContentsFieldNumber << 3 |
                       static_cast<int>(WireType::kDelimited);
  std::array<uint8_t, 16> prefix = {};
  uint8_t* const end = CodedOutputStream::WriteVarint64ToArray(
      bytes, CodedOutputStream::WriteTagToArray(kTag, prefix.data()));
  return RopeOf(std::string(prefix.data(), end));
}

}  // namespace

RequestReader::RequestReader(Endpoint endpoint, const RequestHead& head, Rope body,
                             int64_t max_bytes)
    : endpoint_(std::move(endpoint)),
      json_bytes_(head.Number(kJsonLengthField)),
      max_bytes_(max_bytes),
      body_(std::move(body)) {
  if (head.IsCompressed()) {
    inflater_ = std::make_unique<Inflater>(std::exchange(body_, {}), max_bytes);
  }
}

bool RequestReader::Step() {
  if (inflater_) {
    if (inflater_->Step()) body_ = std::exchange(inflater_, nullptr)->result();
    return false;
  }
  if (!splitter_) {
    binary_position_ = json_bytes_.value_or(body_.size());
    Require(binary_position_ <= body_.size(), "the header ", kJsonLengthField, " is ",
            binary_position_, ", but the body has only ", body_.size(), " bytes");
    splitter_.emplace(body_.Part(0, binary_position_));
  }
  if (parts_.empty()) {
    if (!splitter_->Step()) return false;
    ReadEnvelope();
  } else if (Convert(pending_.front())) {
    pending_.pop_front();
  }
  return pending_.empty();
}

int64_t RequestReader::memory_bytes() const {
  return inflater_ ? inflater_->memory_bytes() : body_.size() + converted_bytes_;
}

Rope RequestReader::TakeMessage() {
  body_ = {};
  splitter_.reset();
  return Joined(std::move(parts_));
}

// The method's handler checks whatever a gRPC request could get wrong too.
void RequestReader::ReadEnvelope() {
  constexpr std::string_view kRequest = "the request";
  const Json json = splitter_->Remainder();
  RequireObject(json, {"id", "parameters", "inputs", "outputs", "model_name"}, kRequest);
  // KServe's client repeats the name here.
  const std::string model = StringMember(json, "model_name", kRequest);
  Require(model.empty() || model == endpoint_.model, "the path names the model '", endpoint_.model,
          "', and the body '", model, "'");
  inference::ModelInferRequest envelope;
  envelope.set_model_name(endpoint_.model);
  envelope.set_model_version(endpoint_.version);
  envelope.set_id(StringMember(json, "id", kRequest));
  const Json& parameters = CopyParameters(json, kRequest, *envelope.mutable_parameters());
  const Json* const all = Member(parameters, "binary_data_output", JsonType::boolean, kRequest);
  binary_outputs_.others = all != nullptr && all->get<bool>();
  envelope.mutable_parameters()->erase("binary_data_output");

  parts_.emplace_back();
  for (const Json& input : MemberOrEmpty(json, "inputs", JsonType::array, kRequest)) {
    RequireObject(input, {"name", "shape", "datatype", "parameters", "data"}, "an input");
    auto& tensor = *envelope.add_inputs();
    tensor.set_name(StringMember(input, "name", "an input"));
    const std::string owner = "input '" + tensor.name() + "'";
    tensor.set_datatype(StringMember(input, "datatype", owner));
    const Json* const sizes = Member(input, "shape", JsonType::array, owner);
    const Shape shape = ReadShape(sizes != nullptr ? &splitter_->ArrayFor(*sizes) : nullptr, owner);
    tensor.mutable_shape()->Assign(shape.begin(), shape.end());
    CopyParameters(input, owner, *tensor.mutable_parameters());
    const std::optional<DataType> type = DataTypeFromName(tensor.datatype());
    JobRequest checked;
    AddContents(tensor.name(),
                type ? &AddInput(checked, tensor.name(), {*type, shape}).spec : nullptr, input);
  }
  Require(binary_position_ == body_.size(), "the body has ", body_.size() - binary_position_,
          " bytes beyond its JSON and the inputs' binary_data_size");
  if (tensor_bytes_ >
      std::min<int64_t>(max_bytes_, std::numeric_limits<int>::max() - kChunkBytes)) {
    Fail(StatusCode::kResourceExhausted, "the inputs take ", ReadableBytes(tensor_bytes_),
         ", and one request may hold at most ", ReadableBytes(max_bytes_), " (--max-message-size)");
  }

  for (const Json& output : MemberOrEmpty(json, "outputs", JsonType::array, kRequest)) {
    RequireObject(output, {"name", "parameters"}, "an output");
    auto& tensor = *envelope.add_outputs();
    tensor.set_name(StringMember(output, "name", "an output"));
    const std::string owner = "output '" + tensor.name() + "'";
    const Json& wishes = CopyParameters(output, owner, *tensor.mutable_parameters());
    if (const Json* const binary = Member(wishes, "binary_data", JsonType::boolean, owner)) {
      binary_outputs_.by_name[tensor.name()] = binary->get<bool>();
    }
  }
  parts_.front() = RopeOf(envelope.SerializeAsString());
}

// `spec` is null for a datatype that the handler is going to refuse.
void RequestReader::AddContents(const std::string& name, const TensorSpec* spec,
                                const Json& input) {
  const std::string owner = "input '" + name + "'";
  const Json* const text = Member(input, "data", JsonType::array, owner);
  const Json* const size = Member(MemberOrEmpty(input, "parameters", JsonType::object, owner),
                                  "binary_data_size", JsonType::number_unsigned, owner);
  Require(text == nullptr || size == nullptr, owner, " has both data and a binary_data_size");
  const size_t part = parts_.size() + 1;
  int64_t bytes = 0;
  Rope binary;
  if (size != nullptr) {
    const int64_t left = body_.size() - binary_position_;
    Require(std::cmp_less_equal(size->get<uint64_t>(), left), owner, " has a binary_data_size of ",
            size->get<uint64_t>(), ", but the body has ", left,
            " bytes left for it behind the JSON, whose length is in the header ", kJsonLengthField);
    bytes = size->get<int64_t>();
    if (bytes > 0) binary = body_.Part(binary_position_, bytes);
    binary_position_ += bytes;
    if (bytes > 0 && json_bytes_ > kLittleJsonBytes) {
      pending_.push_back({part, std::nullopt, RopeBuilder(bytes)});
      converted_bytes_ += bytes;
    }
  } else if (text != nullptr && spec != nullptr) {
    pending_.push_back({part, ElementReader(name, *spec, splitter_->ArrayFor(*text))});
    bytes = spec->bytes();
    converted_bytes_ += bytes;
  }
  tensor_bytes_ += bytes;
  parts_.push_back(ContentsPrefix(bytes));
  parts_.push_back(std::move(binary));
}

bool RequestReader::Convert(Pending& input) {
  Rope& contents = parts_[input.part];
  if (input.text) {
    if (!input.text->Step()) return false;
    contents = input.text->Take();
  } else {
    input.copy.Append(contents.PieceAt(input.copy.size()));
    if (input.copy.size() < contents.size()) return false;
    contents = input.copy.Take();
  }
  return true;
}

}  // namespace cuboid::server
