#include "server/rpc/http/message_json.h"

#include <string>

#include "inference/grpc_service.pb.h"
#include "kernels/base/status.h"

namespace cuboid::server {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// `index` counts only for a repeated field.
Json FieldToJson(const Message& message, const FieldDescriptor* field, int index = 0) {
  const google::protobuf::Reflection& in = *message.GetReflection();
  const bool many = field->is_repeated();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return many ? in.GetRepeatedBool(message, field, index) : in.GetBool(message, field);
    case FieldDescriptor::CPPTYPE_INT32:
      return many ? in.GetRepeatedInt32(message, field, index) : in.GetInt32(message, field);
    case FieldDescriptor::CPPTYPE_INT64:
      return many ? in.GetRepeatedInt64(message, field, index) : in.GetInt64(message, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      return many ? in.GetRepeatedUInt64(message, field, index) : in.GetUInt64(message, field);
    case FieldDescriptor::CPPTYPE_STRING:
      return many ? in.GetRepeatedString(message, field, index) : in.GetString(message, field);
    case FieldDescriptor::CPPTYPE_ENUM:
      return std::string(
          (many ? in.GetRepeatedEnum(message, field, index) : in.GetEnum(message, field))->name());
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(many ? in.GetRepeatedMessage(message, field, index)
                         : in.GetMessage(message, field));
    default:
      Fail(StatusCode::kInternal, field->full_name(), " has no JSON form");
  }
}

}  // namespace

Json ToJson(const Message& message) {
  const google::protobuf::Descriptor* const type = message.GetDescriptor();
  const google::protobuf::Reflection& in = *message.GetReflection();
  Json object = Json::object();
  for (int i = 0; i < type->field_count(); ++i) {
    const FieldDescriptor* const field = type->field(i);
    if (field->has_presence() && !in.HasField(message, field)) continue;
    if (type == inference::InferParameter::descriptor()) return FieldToJson(message, field);
    Json& value = object[std::string(field->name())];
    if (!field->is_repeated()) {
      value = FieldToJson(message, field);
      continue;
    }
    value = field->is_map() ? Json::object() : Json::array();
    for (int index = 0; index < in.FieldSize(message, field); ++index) {
      Json item = FieldToJson(message, field, index);
      if (field->is_map()) {
        value[item["key"].get<std::string>()] = std::move(item["value"]);
      } else {
        value.push_back(std::move(item));
      }
    }
  }
  return object;
}

}  // namespace cuboid::server
