// Decodes the Open Inference Protocol's typed contents straight into a tensor. Parsing them with
// protobuf first would take up to sixteen times the message's size, before any admission.

#include <google/protobuf/io/coded_stream.h>

#include <cstring>
#include <limits>
#include <string_view>

#include "server/rpc/codec/request.h"
#include "server/rpc/codec/rope_stream.h"

namespace cuboid::server {
namespace {

using google::protobuf::io::CodedInputStream;

// The field of InferTensorContents that carries a type, and the range of an integer type.
struct Carrier {
  int field;
  std::string_view name;
  WireType encoding = WireType::kVarint;
  int64_t min = std::numeric_limits<int64_t>::min();
  int64_t max = std::numeric_limits<int64_t>::max();
};

template <typename T>
Carrier Narrow(int field, std::string_view name) {
  return {field, name, WireType::kVarint, std::numeric_limits<T>::min(),
          std::numeric_limits<T>::max()};
}

Carrier CarrierOf(const std::string& name, DataType type) {
  switch (type) {
    case DataType::kBool:
      return Narrow<bool>(1, "bool_contents");
    case DataType::kInt8:
      return Narrow<int8_t>(2, "int_contents");
    case DataType::kInt16:
      return Narrow<int16_t>(2, "int_contents");
    case DataType::kInt32:
      return Narrow<int32_t>(2, "int_contents");
    case DataType::kInt64:
      return {3, "int64_contents"};
    case DataType::kUint8:
      return Narrow<uint8_t>(4, "uint_contents");
    case DataType::kUint16:
      return Narrow<uint16_t>(4, "uint_contents");
    case DataType::kUint32:
      return Narrow<uint32_t>(4, "uint_contents");
    case DataType::kUint64:
      return {5, "uint64_contents"};
    case DataType::kFp32:
      return {6, "fp32_contents", WireType::kFixed32};
    case DataType::kFp64:
      return {7, "fp64_contents", WireType::kFixed64};
    default:
      Fail(StatusCode::kInvalidArgument, "input '", name, "' is ", type,
           ", which travels only in raw_input_contents");
  }
}

struct TypedInput {
  void operator()(const Team& team, std::byte* target) const {
    constexpr int64_t kPollEvery = int64_t{1} << 16;
    RopeStream stream(contents);
    CodedInputStream reader(&stream);
    const int64_t size = SizeOf(spec.type);
    const int64_t elements = spec.elements();
    int64_t count = 0;
    while (reader.CurrentPosition() < contents.size()) {
      team.CheckCancelled();
      const uint32_t tag = reader.ReadTag();
      RequireField(FieldOfTag(tag) == carrier.field);
      // A repeated field comes packed, or one element at a time.
      int length = 1;
      if (TypeOfTag(tag) != carrier.encoding) {
        RequireField(TypeOfTag(tag) == WireType::kDelimited && reader.ReadVarintSizeAsInt(&length));
      }
      const int64_t end = int64_t{reader.CurrentPosition()} + length;
      for (; reader.CurrentPosition() < end; ++count) {
        if (count == elements) FailCount("more");
        if (count % kPollEvery == 0) team.CheckCancelled();
        ReadElement(reader, size, target + count * size);
      }
    }
    if (count < elements) FailCount(std::to_string(count));
  }

  void ReadElement(CodedInputStream& reader, int64_t size, std::byte* target) const {
    if (carrier.encoding != WireType::kVarint) {
      RequireField(reader.ReadRaw(target, static_cast<int>(size)));
      return;
    }
    uint64_t bits = 0;
    RequireField(reader.ReadVarint64(&bits));
    const auto value = static_cast<int64_t>(bits);
    Require(value >= carrier.min && value <= carrier.max, "input '", name, "' has the value ",
            value, ", which is outside the range of ", spec.type);
    std::memcpy(target, &bits, size);
  }

  void RequireField(bool condition) const {
    Require(condition, "input '", name, "' is ", spec.type, ", so its contents must be valid ",
            carrier.name, " and nothing else");
  }

  [[noreturn]] void FailCount(const std::string& found) const {
    Fail(StatusCode::kInvalidArgument, "input '", name, "' of shape ", spec.shape, " needs ",
         spec.elements(), " elements in ", carrier.name, " or raw_input_contents, and has ", found);
  }

  std::string name;
  TensorSpec spec;
  Carrier carrier;
  Rope contents;
};

}  // namespace

Unpack TypedElements(const std::string& name, const TensorSpec& spec, const Rope& contents) {
  if (spec.elements() == 0 && contents.size() == 0) return RawElements(name, spec, contents);
  TypedInput input = {name, spec, CarrierOf(name, spec.type), contents};
  // Each element takes a byte at least, so a short message cannot claim much memory.
  if (contents.size() < spec.elements()) input.FailCount(contents.size() == 0 ? "none" : "fewer");
  return input;
}

}  // namespace cuboid::server
