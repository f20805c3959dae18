// Any bytes must either be refused with an Error, or give an array whose elements can all be read.
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "client/formats/npy.h"
#include "kernels/base/status.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using cuboid::client::Array;
  if (size == 0) return 0;
  const auto file = std::make_shared<cuboid::client::Storage>(size);
  std::memcpy(file->bytes().data(), data, size);
  try {
    const Array array = cuboid::client::ParseNpy(file, "fuzz.npy");
    const cuboid::Box whole = cuboid::WholeBox(array.shape);
    std::vector<std::byte> values(cuboid::ElementCount(array.shape) * sizeof(double));
    array.Read(whole, array.type, values.data());
    Normalized(array, cuboid::client::Normalization::kZScore)
        .Read(whole, cuboid::DataType::kFp32, values.data());
    array.Read(whole, cuboid::DataType::kInt64, values.data());
  } catch (const cuboid::Error&) {
    return 0;
  }
  return 0;
}
