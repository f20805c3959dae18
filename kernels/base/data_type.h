// Element types.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string_view>

namespace cuboid {

// Numbered as both wire protocols number them.
enum class DataType {
  kBool = 1,
  kUint8 = 2,
  kUint16 = 3,
  kUint32 = 4,
  kUint64 = 5,
  kInt8 = 6,
  kInt16 = 7,
  kInt32 = 8,
  kInt64 = 9,
  kFp16 = 10,
  kFp32 = 11,
  kFp64 = 12,
  kBf16 = 14,
};

int64_t SizeOf(DataType type);
bool IsFloat(DataType type);

// The Open Inference Protocol's names: "FP32", "UINT8".
std::string_view Name(DataType type);
std::optional<DataType> DataTypeFromName(std::string_view name);
std::optional<DataType> DataTypeFromNumber(int number);

std::ostream& operator<<(std::ostream& out, DataType type);

}  // namespace cuboid
