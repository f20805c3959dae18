// Maps a DataType to its C++ type. Apart from data_type.h because Eigen is slow to compile.
#pragma once

#include <Eigen/Core>
#include <cstdint>
#include <type_traits>

#include "kernels/base/data_type.h"
#include "kernels/base/status.h"

namespace cuboid {

// Calls visit(std::type_identity<T>{}) with the C++ type T of `type`.
template <typename Visitor>
decltype(auto) VisitType(DataType type, Visitor&& visit) {
  switch (type) {
    case DataType::kBool:
      return visit(std::type_identity<bool>{});
    case DataType::kUint8:
      return visit(std::type_identity<uint8_t>{});
    case DataType::kUint16:
      return visit(std::type_identity<uint16_t>{});
    case DataType::kUint32:
      return visit(std::type_identity<uint32_t>{});
    case DataType::kUint64:
      return visit(std::type_identity<uint64_t>{});
    case DataType::kInt8:
      return visit(std::type_identity<int8_t>{});
    case DataType::kInt16:
      return visit(std::type_identity<int16_t>{});
    case DataType::kInt32:
      return visit(std::type_identity<int32_t>{});
    case DataType::kInt64:
      return visit(std::type_identity<int64_t>{});
    case DataType::kFp16:
      return visit(std::type_identity<Eigen::half>{});
    case DataType::kFp32:
      return visit(std::type_identity<float>{});
    case DataType::kFp64:
      return visit(std::type_identity<double>{});
    case DataType::kBf16:
      return visit(std::type_identity<Eigen::bfloat16>{});
  }
  Fail(StatusCode::kInvalidArgument, "unknown data type ", static_cast<int>(type));
}

}  // namespace cuboid
