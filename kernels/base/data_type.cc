#include "kernels/base/data_type.h"

#include <array>
#include <ostream>

#include "kernels/base/status.h"

namespace cuboid {
namespace {

struct Traits {
  DataType type;
  std::string_view name;
  int64_t size;
  bool is_float;
};

constexpr std::array<Traits, 13> kTraits = {{
    {DataType::kFp32, "FP32", 4, true},
    {DataType::kFp64, "FP64", 8, true},
    {DataType::kFp16, "FP16", 2, true},
    {DataType::kBf16, "BF16", 2, true},
    {DataType::kBool, "BOOL", 1, false},
    {DataType::kUint8, "UINT8", 1, false},
    {DataType::kUint16, "UINT16", 2, false},
    {DataType::kUint32, "UINT32", 4, false},
    {DataType::kUint64, "UINT64", 8, false},
    {DataType::kInt8, "INT8", 1, false},
    {DataType::kInt16, "INT16", 2, false},
    {DataType::kInt32, "INT32", 4, false},
    {DataType::kInt64, "INT64", 8, false},
}};

const Traits& TraitsOf(DataType type) {
  for (const Traits& traits : kTraits) {
    if (traits.type == type) return traits;
  }
  Fail(StatusCode::kInvalidArgument, "unknown data type ", static_cast<int>(type));
}

}  // namespace

int64_t SizeOf(DataType type) { return TraitsOf(type).size; }
bool IsFloat(DataType type) { return TraitsOf(type).is_float; }
std::string_view Name(DataType type) { return TraitsOf(type).name; }

std::optional<DataType> DataTypeFromName(std::string_view name) {
  for (const Traits& traits : kTraits) {
    if (traits.name == name) return traits.type;
  }
  return std::nullopt;
}

std::optional<DataType> DataTypeFromNumber(int number) {
  for (const Traits& traits : kTraits) {
    if (static_cast<int>(traits.type) == number) return traits.type;
  }
  return std::nullopt;
}

std::ostream& operator<<(std::ostream& out, DataType type) { return out << Name(type); }

}  // namespace cuboid
